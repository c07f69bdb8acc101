"""One plugin of each kind. Each has its own module, so that only those in use are imported."""
