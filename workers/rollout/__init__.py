"""The loop that steps a worker's players, runs the policy and records experience."""
