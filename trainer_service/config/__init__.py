"""ML-Agents' YAML and flags, as typed and frozen settings."""
