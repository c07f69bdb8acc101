"""The statistics of runs, episodes and updates, as plain data."""
