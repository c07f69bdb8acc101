"""Starting and supervising a run's own workers, with or without Ray."""
