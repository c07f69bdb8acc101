"""The commands that prepare and start training."""
