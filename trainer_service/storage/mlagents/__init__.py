"""Going on from what `mlagents-learn` has left."""
