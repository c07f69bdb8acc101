"""Expert demonstrations: reading `.demo` files into trajectories."""
