"""One plugin of each kind. Separate modules mean that only the plugins in use are imported."""
