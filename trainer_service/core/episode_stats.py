"""The TensorBoard tags that more than one part of corral knows by name."""

from collections.abc import Collection
from statistics import fmean

from trainer_service.core.protocol import Aggregation, Episode, PlayerStat

CUMULATIVE_REWARD = "Environment/Cumulative Reward"
GROUP_REWARD = "Environment/Group Cumulative Reward"
EPISODE_LENGTH = "Environment/Episode Length"
ELO = "Self-play/ELO"


def episode_stats(episode: Episode) -> list[PlayerStat]:
    """Put an episode's figures under their tags.

    Args:
        episode: One agent's.
    """
    stats = [
        PlayerStat(CUMULATIVE_REWARD, episode.reward, Aggregation.HISTOGRAM),
        PlayerStat(EPISODE_LENGTH, episode.decisions),
    ]
    if episode.group_reward is not None:
        stats.append(PlayerStat(GROUP_REWARD, episode.group_reward, Aggregation.HISTOGRAM))
    return stats


def mean_group_reward(episodes: Collection[Episode]) -> float | None:
    """Average over the groups that have ended, for each of which one episode speaks.

    Args:
        episodes: Any number.
    """
    rewards = [each.group_reward for each in episodes if each.group_reward is not None]
    return fmean(rewards) if rewards else None


def mean_return(episodes: Collection[Episode]) -> float:
    """Add the mean reward of the agents and that of their groups.

    Args:
        episodes: At least one.
    """
    return fmean(each.reward for each in episodes) + (mean_group_reward(episodes) or 0.0)
