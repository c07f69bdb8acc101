"""`corral tune`: a search for settings, in which Optuna chooses the trials and prunes them."""
