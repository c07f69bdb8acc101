"""A scene's StatsRecorder values over just the episodes that count in an evaluation.

While the last counted episodes run, the other agents play on, and the episodes that they finish
are short ones. Unity does not say which agent recorded a value, so values are attributed by their
timing. A stat that comes as episodes end belongs to those episodes. Any other stat belongs to the
agents that are playing.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from trainer_service.core.protocol import Aggregation, PlayerStat
from trainer_service.core.scoring.confidence import Estimate

# A stat describes whole episodes if at least this share of its values comes as episodes end.
_MIN_SHARE_AT_ENDINGS = 0.9
_BATCHES = 20  # Values from nearby steps are alike, so an interval takes them in batches.


@dataclass
class _Samples:
    """Values, each weighted by the chance that it is of a counted episode."""

    values: list[float] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)

    def add(self, values: Sequence[float], are_counted: Sequence[bool]) -> None:
        """Add one tick's values, given whether each episode that may have recorded them counts."""
        for value, weight in zip(values, _weights(len(values), are_counted), strict=True):
            if weight and math.isfinite(value):  # One NaN would hide all the other values.
                self.values.append(value)
                self.weights.append(weight)


@dataclass
class _Stat:
    aggregation: Aggregation
    count: int = 0
    count_at_endings: int = 0
    of_endings: _Samples = field(default_factory=_Samples)
    of_steps: _Samples = field(default_factory=_Samples)

    @property
    def is_of_episodes(self) -> bool:
        return self.count > 0 and self.count_at_endings >= _MIN_SHARE_AT_ENDINGS * self.count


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
        by_key: defaultdict[str, list[float]] = defaultdict(list)
        for key, value, aggregation in stats:
            by_key[key].append(value)
            if key not in self._stats:
                self._stats[key] = _Stat(aggregation)
        for key, values in by_key.items():
            stat = self._stats[key]
            if playing:  # Before the first decisions, OnEpisodeBegin reports on no episode.
                stat.count += len(values)
                if ending:
                    stat.count_at_endings += len(values)
            stat.of_endings.add(values, ending)
            stat.of_steps.add(values, playing or [True])

    @property
    def sums(self) -> set[str]:
        """The keys of the stats that are totals, which grow with the number of episodes."""
        return {key for key, stat in self._stats.items() if stat.aggregation == Aggregation.SUM}

    def estimates(self) -> dict[str, Estimate]:
        """Aggregate each stat as the scene asks, leaving out stats that no counted episode had."""
        estimates = {}
        for key, stat in self._stats.items():
            samples = stat.of_endings if stat.is_of_episodes else stat.of_steps
            if samples.values:
                batches = len(samples.values) if stat.is_of_episodes else _BATCHES
                estimates[key] = _estimate(samples, stat.aggregation, batches)
        return estimates


def _weights(count: int, are_counted: Sequence[bool]) -> Sequence[float]:
    """Return, for each of `count` values, the chance that a counted episode recorded it.

    If there is one value for each episode, Unity lists values and episodes in the same order.
    """
    if count == len(are_counted):
        return are_counted
    counted_share = fmean(are_counted) if are_counted else 0.0
    return [counted_share] * count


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
        weight_before = weights.cumsum() - weights
        batch_of = np.minimum(weight_before * count // weights.sum(), count - 1)
        residuals = np.bincount(batch_of.astype(int), weights * (values - mean))
        variance = float(residuals @ residuals * count / weights.sum() ** 2)
    return Estimate.from_error(mean, math.sqrt(variance / max(1, count - 1)), count)
