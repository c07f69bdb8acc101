"""Starting a run: a `RunRequest` is resolved to a `RunSpec`, which `run_training` runs."""
