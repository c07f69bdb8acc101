"""The TensorBoard tags of an update's statistics that are both written and read."""

APPROXIMATE_KL = "Policy/Approximate KL"
ENTROPY = "Policy/Entropy"
EXPLAINED_VARIANCE = "Policy/Explained Variance"
GRADIENT_NORM = "Policy/Gradient Norm"
IMITATION_LOSS = "Losses/Pretraining Loss"
LAG = "Policy/Lag"
REWARD_PER_STEP = "Environment/Reward Per Step"
