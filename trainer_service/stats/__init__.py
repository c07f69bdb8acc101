"""Statistics: gathering them, keeping them and writing them out."""
