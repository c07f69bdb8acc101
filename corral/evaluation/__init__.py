"""Judging models by playing them: scores, gates, matches and rankings."""
