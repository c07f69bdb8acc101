"""The algorithms: what to keep of experience, and how to learn from it."""
