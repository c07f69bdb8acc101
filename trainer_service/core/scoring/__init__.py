"""How good a policy is, and who won a game."""
