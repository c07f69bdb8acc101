"""A run's folder: its layout, its file formats, and `StoredRun`, which reads it. No torch."""
