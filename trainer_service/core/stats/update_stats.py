"""TensorBoard tags that an update writes and other code, such as the diagnostics, reads."""

APPROXIMATE_KL = "Policy/Approximate KL"
ENTROPY = "Policy/Entropy"
EXPLAINED_VARIANCE = "Policy/Explained Variance"
GRADIENT_NORM = "Policy/Gradient Norm"
IMITATION_LOSS = "Losses/Pretraining Loss"
LAG = "Policy/Lag"
REWARD_PER_STEP = "Environment/Reward Per Step"
