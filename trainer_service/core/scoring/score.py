"""How good a policy is. All code that ranks, stops, gates or shows a policy uses this score.

A score is the mean return of some episodes, group reward included. The episodes must be chosen by
when they began, as `cohorts.py` does, since the first to end are the shortest. Under self-play
the returns cancel out, and the score is a rating from the results of `games.py`.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple, Protocol, Self

import numpy as np

from trainer_service.core.protocol import Episode
from trainer_service.core.scoring.confidence import LEVEL, Estimate, critical_t, estimate_share

RECENT_EPISODES = 100
"""A run's current score is of this many episodes, or of one for each agent if that is more."""

MAX_RECENT_EPISODES = 1000


class Returns(Protocol):
    """What a score needs of an episode."""

    @property
    def reward(self) -> float: ...

    @property
    def group_reward(self) -> float | None:
        """The group's return, which only one episode of each group carries."""

    @property
    def is_unfinished(self) -> bool:
        """Whether the episode was overdue, so that it counts with its return so far."""


@dataclass(frozen=True)
class Score:
    """How well a policy plays.

    Attributes:
        mean: The mean return with group reward, or under self-play the Elo rating.
        low: With `high`, the 95% confidence interval. None for a single episode.
        episodes: How many episodes, groups or games the score rests on.
        unfinished: How many of its episodes were overdue, and count with their return so far.
        stats: The means of the scene's stats over the same episodes, with a sum per episode.
    """

    mean: float
    low: float | None = None
    high: float | None = None
    episodes: int = 0
    unfinished: int = 0
    stats: dict[str, float] = field(default_factory=dict)

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.mean, self.low, self.high, self.episodes)

    def is_clearly_below(self, other: "Score") -> bool:
        return self.estimate.is_clearly_below(other.estimate)

    def as_best_of(self, scores: int) -> Self:
        """Widen the interval by Bonferroni's rule, since the best of many scores is biased up."""
        if self.low is None:
            return self
        level = 1 - (1 - LEVEL) / scores
        margin = self.estimate.standard_error * critical_t(self.episodes - 1, level)
        return replace(self, low=self.mean - margin, high=self.mean + margin)

    def with_stats(self, stats: dict[str, float]) -> Self:
        return replace(self, stats=stats)

    def reaching(self, value: float) -> Self:
        """Widen the interval to hold a value."""
        if self.low is None or self.high is None:
            return self
        return replace(self, low=min(self.low, value), high=max(self.high, value))

    def describe(self, noun: str = "episode") -> str:
        """Format as `0.31 (95%: 0.26 to 0.35, 400 episodes)`."""
        if not self.episodes:
            return f"{self.mean:.4g}"
        details = []
        if self.low is not None:
            details.append(f"{LEVEL:.0%}: {self.low:.4g} to {self.high:.4g}")
        details.append(f"1 {noun}" if self.episodes == 1 else f"{self.episodes:,} {noun}s")
        if self.unfinished:
            details.append(f"{self.unfinished:,} unfinished")
        return f"{self.mean:.4g} ({', '.join(details)})"


class Rank(NamedTuple):
    """Orders a run's policies. A later lesson outranks any score in an earlier one.

    Attributes:
        lessons: The number of completed lessons, over all parameters.
        value: The score less one standard error, so that a few lucky episodes do not win, and
            without the rewards that a steered parameter weights.
    """

    lessons: int
    value: float


def score_episodes(episodes: Collection[Returns], nearby: Collection[Returns] = ()) -> Score | None:
    """Return the mean return plus the mean group return, or None if no episode has finished.

    Args:
        nearby: Episodes of similar policies. The interval allows for their highest and lowest
            returns, since ten wins in a row do not show that a policy never loses.
    """
    unfinished = sum(each.is_unfinished for each in episodes)
    if unfinished == len(episodes):
        return None
    own, shared = _returns(episodes)
    nearby_own, nearby_shared = _returns(nearby)
    # A group's members succeed or fail together, so a group is one sample. Their own returns may
    # move with the group's, so the two deviations add up.
    samples = len(shared) or len(own)
    deviation = _deviation(own, nearby_own) + _deviation(shared, nearby_shared)
    estimate = Estimate.from_error(mean_return(episodes), deviation / math.sqrt(samples), samples)
    return Score(*estimate, unfinished)


def score_rating(rating: float, results: Collection[float]) -> Score:
    """Give an Elo rating the interval of its recent results, each of which is from 0 to 1."""
    if len(results) < 2:
        return Score(rating, episodes=len(results))
    # Half a point more for each side keeps the odds finite after a clean sweep.
    share = estimate_share(sum(results) + 0.5, len(results) + 1)
    assert share.low is not None
    assert share.high is not None
    low = rating + _to_elo(share.low) - _to_elo(share.mean)
    high = rating + _to_elo(share.high) - _to_elo(share.mean)
    return Score(rating, low, high, len(results))


def mean_return(episodes: Collection[Returns]) -> float:
    """Return only the mean of a score, from at least one episode."""
    own, shared = _returns(episodes)
    return fmean(own) + fmean(shared or [0.0])


def mean_group_reward(episodes: Collection[Returns]) -> float | None:
    """Average the returns of the groups that ended, if any did."""
    _, shared = _returns(episodes)
    return fmean(shared) if shared else None


def mean_stats(episodes: Iterable[Episode]) -> dict[str, float]:
    """Average the scene's stats that have been credited to some episodes."""
    totals: defaultdict[str, float] = defaultdict(float)
    samples: defaultdict[str, float] = defaultdict(float)
    for episode in episodes:
        for key, total, count in episode.stats:
            totals[key] += total
            samples[key] += count
    # Shares such as a third do not add up exactly, which must not break a limit such as `min: 1`.
    return {key: float(f"{totals[key] / samples[key]:.7g}") for key in sorted(totals)}


def _to_elo(share: float) -> float:
    return 400 * math.log10(share / (1 - share))


def _returns(episodes: Collection[Returns]) -> tuple[list[float], list[float]]:
    """Return the agents' own returns, and the returns of the groups that ended."""
    own = [each.reward for each in episodes]
    shared = [each.group_reward for each in episodes if each.group_reward is not None]
    return own, shared


def _deviation(returns: Sequence[float], nearby: Sequence[float]) -> float:
    if returns and nearby:
        returns = [*returns, min(nearby), max(nearby)]
    return float(np.std(returns, ddof=1)) if len(returns) > 1 else 0.0
