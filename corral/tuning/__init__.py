"""`corral tune`: searching for settings with Ray Tune, Optuna and ASHA."""
