"""The network that acts, and its export to Unity."""
