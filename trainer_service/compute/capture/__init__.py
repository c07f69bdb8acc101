"""Capturing a gradient step once, to run it again without Python's overhead."""
