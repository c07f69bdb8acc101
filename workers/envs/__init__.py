"""The kinds of simulation that a worker can step."""
