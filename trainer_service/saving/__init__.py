"""Writing a run's checkpoints, models, curves and status files."""
