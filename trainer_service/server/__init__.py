"""The gRPC services: thin adapters over the learner."""
