"""A scene's StatsRecorder values over just the episodes that count in an evaluation.

While the last counted episodes run, the other agents play on, and the episodes that they finish
are short ones. Unity does not say which agent recorded a value, so this goes by timing. A stat
that comes as episodes end belongs to those episodes, and any other to the agents that are playing.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from trainer_service.core.protocol import Aggregation, PlayerStat
from trainer_service.core.scoring.confidence import Estimate

_MIN_SHARE_AT_ENDINGS = 0.9  # of a stat's values, for it to be one of whole episodes
_BATCHES = 20  # Values from nearby steps are alike, so an interval takes them in batches.


@dataclass
class _Samples:
    """Values, each weighted by the chance that it is of a counted episode."""

    values: list[float] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)

    def add(self, value: float, weight: float) -> None:
        if weight:
            self.values.append(value)
            self.weights.append(weight)


@dataclass
class _Stat:
    aggregation: Aggregation
    count: int = 0
    count_at_endings: int = 0
    of_endings: _Samples = field(default_factory=_Samples)
    of_steps: _Samples = field(default_factory=_Samples)


class CountedStats:
    """Collects the stats of an evaluation's ticks."""

    def __init__(self) -> None:
        self._stats: dict[str, _Stat] = {}

    def add(
        self, stats: Sequence[PlayerStat], ending: Sequence[bool], playing: Sequence[bool]
    ) -> None:
        """Record one tick's values.

        Args:
            ending: For each episode that has ended in this tick, in order, whether it counts.
            playing: The same for each episode that was running before this tick.
        """
        by_key = defaultdict[str, list[float]](list)
        for key, value, aggregation in stats:
            by_key[key].append(value)
            if key not in self._stats:
                self._stats[key] = _Stat(aggregation)
        for key, values in by_key.items():
            stat = self._stats[key]
            if playing:  # Before the first decisions, OnEpisodeBegin reports on no episode.
                stat.count += len(values)
                stat.count_at_endings += len(values) if ending else 0
            for samples, are_counted in (
                (stat.of_endings, ending),
                (stat.of_steps, playing or [True]),
            ):
                for value, weight in zip(values, _weights(len(values), are_counted), strict=True):
                    if math.isfinite(value):  # One NaN would hide all the other values.
                        samples.add(value, weight)

    @property
    def sums(self) -> set[str]:
        """The keys of the stats that are totals, which grow with the number of episodes."""
        return {key for key, stat in self._stats.items() if stat.aggregation == Aggregation.SUM}

    def estimates(self) -> dict[str, Estimate]:
        """Aggregate each stat as the scene asks. One that no counted episode had is left out."""
        estimates = {}
        for key, stat in self._stats.items():
            is_of_episodes = stat.count_at_endings >= _MIN_SHARE_AT_ENDINGS * stat.count > 0
            samples = stat.of_endings if is_of_episodes else stat.of_steps
            if samples.values:
                batches = len(samples.values) if is_of_episodes else _BATCHES
                estimates[key] = _estimate(samples, stat.aggregation, batches)
        return estimates


def _weights(count: int, are_counted: Sequence[bool]) -> Sequence[float]:
    """With one value for each episode, Unity lists both in the same order."""
    if count == len(are_counted):
        return are_counted
    return [fmean(are_counted or [False])] * count


def _estimate(samples: _Samples, aggregation: Aggregation, batches: int) -> Estimate:
    if aggregation == Aggregation.MOST_RECENT:
        return Estimate(samples.values[-1], None, None, 1)
    values = np.array(samples.values)
    weights = np.array(samples.weights, float)
    count = max(1, min(batches, round(weights.sum())))
    if aggregation == Aggregation.SUM:  # Even if all values are 1, their number is by chance.
        return Estimate.from_error(float(weights @ values), math.sqrt(weights @ values**2), count)
    mean = float(np.average(values, weights=weights))
    if batches >= len(values):
        variance = float(np.average((values - mean) ** 2, weights=weights))
    else:
        batch_of = np.minimum((weights.cumsum() - weights) * count // weights.sum(), count - 1)
        residuals = np.bincount(batch_of.astype(int), weights * (values - mean))
        variance = float(residuals @ residuals * count / weights.sum() ** 2)
    return Estimate.from_error(mean, math.sqrt(variance / max(1, count - 1)), count)
