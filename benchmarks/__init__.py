"""Measurements of speed. `docs/reference/performance.md` says how to run them."""
