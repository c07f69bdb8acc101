"""gRPC servers, channels and methods."""
