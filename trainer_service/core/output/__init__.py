"""Writing to files, logs and terminals safely."""
