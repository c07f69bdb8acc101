"""The commands that test, export and publish models."""
