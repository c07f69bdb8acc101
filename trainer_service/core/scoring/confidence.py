"""A mean with its confidence interval."""

import math
from collections.abc import Sequence
from functools import lru_cache
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np

LEVEL = 0.95
_MANY_SAMPLES = 60  # From here on, one correction term gives Student's t to three digits.


class Estimate(NamedTuple):
    """A mean with its 95% confidence interval, which needs two or more independent samples."""

    mean: float
    low: float | None
    high: float | None
    samples: int

    @classmethod
    def from_error(cls, mean: float, standard_error: float, samples: int) -> "Estimate":
        """Build Student's t interval around a mean."""
        if samples < 2:
            return cls(mean, None, None, samples)
        margin = critical_t(samples - 1) * standard_error
        return cls(mean, mean - margin, mean + margin, samples)

    @property
    def margin(self) -> float:
        """Half of the interval's width, or 0 if there is none."""
        return 0.0 if self.low is None or self.high is None else (self.high - self.low) / 2

    @property
    def standard_error(self) -> float:
        return self.margin / critical_t(max(1, self.samples - 1))

    def is_clearly_below(self, other: "Estimate", level: float = LEVEL) -> bool:
        """Whether the interval of the difference lies below 0, by more than rounding."""
        margin = math.hypot(self._margin_at(level), other._margin_at(level))
        rounding = 1e-6 * abs(other.mean)
        return other.mean - self.mean > margin + rounding

    def _margin_at(self, level: float) -> float:
        return self.standard_error * critical_t(max(1, self.samples - 1), level)


def estimate(values: Sequence[float], clusters: Sequence[int] | None = None) -> Estimate | None:
    """Return the mean with Student's t interval, or None if there are no values.

    Args:
        clusters: A number for each value. Values with the same number count as one sample.
    """
    if not values:
        return None
    mean = fmean(values)
    _, cluster_of = np.unique(clusters or range(len(values)), return_inverse=True)
    residuals = np.bincount(cluster_of, np.subtract(values, mean))
    count = len(residuals)
    sum_of_squares = residuals @ residuals
    standard_error = math.sqrt(sum_of_squares * count / max(1, count - 1)) / len(values)
    return Estimate.from_error(mean, standard_error, count)


def estimate_share(points: float, games: int) -> Estimate:
    """Return a share with Wilson's interval, which unlike Student's holds near 0 and 1."""
    share = points / games
    spread = NormalDist().inv_cdf((1 + LEVEL) / 2) ** 2 / games
    centre = (share + spread / 2) / (1 + spread)
    margin = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return Estimate(share, max(0.0, centre - margin), min(1.0, centre + margin), games)


@lru_cache(maxsize=256)
def critical_t(degrees_of_freedom: int, level: float = LEVEL) -> float:
    """Return the two-sided critical value of Student's t, without depending on SciPy."""
    if degrees_of_freedom >= _MANY_SAMPLES:
        normal = NormalDist().inv_cdf((1 + level) / 2)
        return normal + (normal**3 + normal) / (4 * degrees_of_freedom)
    # With n degrees of freedom and t = √n·tan(a), the density of a is proportional to cosⁿ⁻¹(a).
    angles = np.linspace(0, math.pi / 2, 1 << 12)
    density = np.cos(angles) ** (degrees_of_freedom - 1)
    mass = np.cumsum(density) - (density + density[0]) / 2  # by trapezoids
    return math.sqrt(degrees_of_freedom) * math.tan(np.interp(level * mass[-1], mass, angles))
