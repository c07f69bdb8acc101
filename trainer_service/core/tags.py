"""The TensorBoard tags that more than one part of corral knows by name."""

CUMULATIVE_REWARD = "Environment/Cumulative Reward"
GROUP_REWARD = "Environment/Group Cumulative Reward"
EPISODE_LENGTH = "Environment/Episode Length"
ELO = "Self-play/ELO"
