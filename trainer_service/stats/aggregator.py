"""Many values per tag, reduced to one point for each summary."""

import math
from collections import defaultdict

from trainer_service.core.conversation import Aggregation

_MAX_SAMPLES = 100_000  # for one histogram


class Aggregator:
    """Gathers values between two summaries. Only histograms keep more than a sum and a count."""

    def __init__(self) -> None:
        """Start empty."""
        self._totals: dict[str, tuple[float, int]] = {}  # a sum and its divisor
        self.samples: defaultdict[str, list[float]] = defaultdict(list)

    def add(self, tag: str, value: float, aggregation: Aggregation = Aggregation.AVERAGE) -> None:
        """Record a value.

        Args:
            tag: Its name in TensorBoard.
            value: Left out unless finite, since one NaN would blot out all the others.
            aggregation: How it combines with the tag's other values.
        """
        if not math.isfinite(value):
            return
        total, count = self._totals.get(tag, (0.0, 0))
        match aggregation:
            case Aggregation.MOST_RECENT:
                self._totals[tag] = value, 1
            case Aggregation.SUM:
                self._totals[tag] = total + value, 1
            case _:
                self._totals[tag] = total + value, count + 1
        if aggregation == Aggregation.HISTOGRAM and len(self.samples[tag]) < _MAX_SAMPLES:
            self.samples[tag].append(value)

    def scalars(self) -> dict[str, float]:
        """Return one value for each tag."""
        return {tag: total / count for tag, (total, count) in self._totals.items()}
