"""Measurements of speed. `docs/performance.md` says how to run them."""
