"""Statistics of finished episodes, and their TensorBoard tags."""

from trainer_service.core.protocol import Aggregation, Episode, PlayerStat
from trainer_service.core.stats.update_stats import REWARD_PER_STEP

CUMULATIVE_REWARD = "Environment/Cumulative Reward"
GROUP_REWARD = "Environment/Group Cumulative Reward"
EPISODE_LENGTH = "Environment/Episode Length"
ELO = "Self-play/ELO"
WIN_RATE = "Win Rate/"  # followed by the outside model
LEAD = "Lead/"  # followed by the outside model
LESSON_NUMBER = "Environment/Lesson Number/"  # followed by the parameter
RESUMED_FROM = "Run/Resumed From Step"
STEERED_PARAMETER = "Steered/"  # followed by the parameter

_OWN_TAGS = (
    CUMULATIVE_REWARD,
    GROUP_REWARD,
    EPISODE_LENGTH,
    REWARD_PER_STEP,
    LESSON_NUMBER,
    RESUMED_FROM,
    ELO,
    WIN_RATE,
    LEAD,
    "Policy/",
    "Losses/",
)


def is_own_tag(tag: str) -> bool:
    """Whether a summary's tag is one that every run has, and not the scene's or a parameter's."""
    return tag.startswith(_OWN_TAGS)


def episode_stats(episode: Episode) -> list[PlayerStat]:
    """Return an episode's reward, length and group reward under their TensorBoard tags."""
    stats = [
        PlayerStat(CUMULATIVE_REWARD, episode.reward, Aggregation.HISTOGRAM),
        PlayerStat(EPISODE_LENGTH, episode.decisions),
    ]
    if episode.group_reward is not None:
        stats.append(PlayerStat(GROUP_REWARD, episode.group_reward, Aggregation.HISTOGRAM))
    return stats
