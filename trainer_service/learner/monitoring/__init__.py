"""Judging how a behaviour learns: its statistics, its best policy, its target and its findings."""
