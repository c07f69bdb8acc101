"""Bounds on a scene's stats, which a policy must keep to before its return counts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

_MAX_EXCESS = 1e6  # also that of a stat that was not recorded


@dataclass(frozen=True)
class Limit:
    """A bound on the mean of one of the scene's stats.

    Attributes:
        by: The environment parameter that the run steers in order to meet the limit.
    """

    stat: str
    min: float | None = None
    max: float | None = None
    by: str | None = None

    def excess(self, stats: Mapping[str, float]) -> float:
        """Return how far the stat is out of bounds, as a share of the bound, or else 0."""
        value = stats.get(self.stat)
        if value is None:
            return _MAX_EXCESS
        if self.max is not None and value > self.max:
            bound = self.max
        elif self.min is not None and value < self.min:
            bound = self.min
        else:
            return 0.0
        return min(_MAX_EXCESS, abs(value - bound) / (abs(bound) or 1.0))

    def describe(self) -> str:
        """Format the bounds, as in `at most 0.02`."""
        if self.min is None:
            return f"at most {self.max:g}"
        if self.max is None:
            return f"at least {self.min:g}"
        return f"from {self.min:g} to {self.max:g}"

    def describe_breach(self, stats: Mapping[str, float]) -> str:
        state = f"is {stats[self.stat]:.4g}" if self.stat in stats else "was not recorded"
        return f"{self.stat} {state}, and must be {self.describe()}."


def total_excess(limits: Iterable[Limit], stats: Mapping[str, float]) -> float:
    """Return 0 if all limits hold. Policies are ordered by this before they are by score."""
    return sum(limit.excess(stats) for limit in limits)


def describe_breaches(limits: Iterable[Limit], stats: Mapping[str, float]) -> list[str]:
    """Return a sentence for each limit that does not hold."""
    return [limit.describe_breach(stats) for limit in limits if limit.excess(stats)]
