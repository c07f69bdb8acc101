"""The typed run specification, and the function that runs it."""
