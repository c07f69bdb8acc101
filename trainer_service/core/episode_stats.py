"""Statistics of finished episodes: their TensorBoard tags and their mean rewards."""

from collections.abc import Collection
from statistics import fmean

from trainer_service.core.protocol import Aggregation, Episode, PlayerStat

CUMULATIVE_REWARD = "Environment/Cumulative Reward"
GROUP_REWARD = "Environment/Group Cumulative Reward"
EPISODE_LENGTH = "Environment/Episode Length"
ELO = "Self-play/ELO"
LESSON_NUMBER = "Environment/Lesson Number/"  # followed by the parameter
RESUMED_FROM = "Run/Resumed From Step"


def episode_stats(episode: Episode) -> list[PlayerStat]:
    """Return an episode's reward, length and group reward under their TensorBoard tags."""
    stats = [
        PlayerStat(CUMULATIVE_REWARD, episode.reward, Aggregation.HISTOGRAM),
        PlayerStat(EPISODE_LENGTH, episode.decisions),
    ]
    if episode.group_reward is not None:
        stats.append(PlayerStat(GROUP_REWARD, episode.group_reward, Aggregation.HISTOGRAM))
    return stats


def mean_group_reward(episodes: Collection[Episode]) -> float | None:
    """Average the rewards of the groups that ended. One episode per group carries its reward."""
    rewards = [each.group_reward for each in episodes if each.group_reward is not None]
    return fmean(rewards) if rewards else None


def mean_return(episodes: Collection[Episode]) -> float:
    """Return the mean agent reward plus the mean group reward of at least one episode."""
    return fmean(each.reward for each in episodes) + (mean_group_reward(episodes) or 0.0)
