"""The commands that follow, steer and fetch a run."""
