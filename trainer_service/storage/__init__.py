"""The run folder, and saving and restoring checkpoints."""
