"""A mean with its confidence interval."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np

LEVEL = 0.95


class Estimate(NamedTuple):
    """A mean with its 95% confidence interval, which needs two or more independent samples."""

    mean: float
    low: float | None
    high: float | None
    samples: int

    @property
    def margin(self) -> float:
        """Half of the interval's width, or 0 if there is none."""
        return 0.0 if self.low is None or self.high is None else (self.high - self.low) / 2

    def is_clearly_below(self, other: "Estimate") -> bool:
        """Whether the interval of the difference lies below 0, by more than rounding."""
        margin = math.hypot(self.margin, other.margin) + 1e-6 * abs(other.mean)
        return other.mean - self.mean > margin


def estimate(values: Sequence[float], clusters: Sequence[int] | None = None) -> Estimate | None:
    """Return the mean with Student's t interval, or None if there are no values.

    Args:
        clusters: A number for each value. Values that share one count as one sample.
    """
    if not values:
        return None
    mean = fmean(values)
    _, cluster_of = np.unique(clusters or range(len(values)), return_inverse=True)
    residuals = np.bincount(cluster_of, np.subtract(values, mean))
    if (count := len(residuals)) == 1:
        return Estimate(mean, None, None, count)
    standard_error = math.sqrt(residuals @ residuals * count / (count - 1)) / len(values)
    margin = _critical_t(count - 1) * standard_error
    return Estimate(mean, mean - margin, mean + margin, count)


def estimate_share(points: float, games: int) -> Estimate:
    """Return a share with Wilson's interval, which unlike Student's holds near 0 and 1."""
    share, spread = points / games, NormalDist().inv_cdf((1 + LEVEL) / 2) ** 2 / games
    centre = (share + spread / 2) / (1 + spread)
    margin = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return Estimate(share, max(0.0, centre - margin), min(1.0, centre + margin), games)


def _critical_t(degrees_of_freedom: int) -> float:
    """Return the two-sided critical value of Student's t, without depending on SciPy.

    With n degrees of freedom and t = √n·tan(a), the density of a is proportional to cosⁿ⁻¹(a).
    """
    angles = np.linspace(0, math.pi / 2, 1 << 17)
    density = np.cos(angles) ** (degrees_of_freedom - 1)
    mass = np.cumsum(density) - (density + density[0]) / 2  # by trapezoids
    return math.sqrt(degrees_of_freedom) * math.tan(np.interp(LEVEL * mass[-1], mass, angles))
