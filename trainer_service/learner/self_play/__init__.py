"""Self-play: opponent pools, Elo ratings and the choice of the learning team."""
