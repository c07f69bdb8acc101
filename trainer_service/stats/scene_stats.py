"""Crediting a scene's StatsRecorder values to episodes, so that every score has them."""

import math
from collections.abc import Collection, Iterable, Sequence

from trainer_service.core.protocol import Aggregation, Episode, PlayerStat, StatTotal

_MAX_KEYS = 32  # Each of a checkpoint's recent episodes stores this many.


class SceneStatCredit:
    """Shares the values that have come since episodes last ended among the next that end.

    Unity does not say which agent recorded a value, but most are recorded as an episode ends.
    """

    def __init__(self, limited: Collection[str]) -> None:
        """Follow the `limited` stats, and the first others to appear."""
        self._keys = set(limited)
        self._pending: dict[str, tuple[float, float]] = {}  # a sum and its divisor
        self._sums: dict[str, float] = {}  # of the stats that the scene wants added up

    def add(self, stats: Iterable[PlayerStat]) -> None:
        for key, value, aggregation in stats:
            if len(self._keys) < _MAX_KEYS:
                self._keys.add(key)
            if key not in self._keys or not math.isfinite(value):
                continue
            if aggregation == Aggregation.SUM:
                self._sums[key] = self._sums.get(key, 0.0) + value
            elif aggregation == Aggregation.MOST_RECENT:
                self._pending[key] = value, 1
            else:
                total, count = self._pending.get(key, (0.0, 0))
                self._pending[key] = total + value, count + 1

    def credit(self, episodes: Sequence[Episode]) -> tuple[Episode, ...]:
        """Return a delivery's episodes with their stats. A sum counts as an amount per episode."""
        ended = sum(not each.is_unfinished for each in episodes)
        if not ended:
            return tuple(episodes)
        totals = {key: (total, float(ended)) for key, total in self._sums.items()} | self._pending
        stats = tuple(
            StatTotal(key, total / ended, count / ended) for key, (total, count) in totals.items()
        )
        self._pending = {}
        self._sums = dict.fromkeys(self._sums, 0.0)
        return tuple(
            each if each.is_unfinished else each._replace(stats=stats) for each in episodes
        )
