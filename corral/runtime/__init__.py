"""Starting a run: a `RunRequest` is resolved to a `RunSpec`, which `launch` runs."""
