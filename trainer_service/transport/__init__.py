"""gRPC servers and channels, with their tokens and TLS."""
