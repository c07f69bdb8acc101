"""Which value each setting of a run has. `overlay.py` shows the order of the sources."""
