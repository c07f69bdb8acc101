"""From YAML text and flags to validated settings."""
