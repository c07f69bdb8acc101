"""Capturing a gradient step once, to run it again without Python's overhead.

This package also holds the learner's uses of torch's private names, which an upgrade may break.
"""
