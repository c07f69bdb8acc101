"""How `StoredRun` finds its answers, with a module for each kind of question."""
