"""Gymnasium environments, and configurations that solve a few. It needs the `gym` extra."""
