"""A mean with its confidence interval."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np

LEVEL = 0.95


class Estimate(NamedTuple):
    """Student's interval, which takes the values to be independent. One value has none."""

    mean: float
    low: float | None
    high: float | None
    samples: int


def estimate(values: Sequence[float]) -> Estimate:
    """Sum up some returns.

    Args:
        values: At least one.
    """
    mean, count = fmean(values), len(values)
    if count == 1:
        return Estimate(mean, None, None, count)
    margin = _critical_t(count - 1) * stdev(values) / math.sqrt(count)
    return Estimate(mean, mean - margin, mean + margin, count)


def _critical_t(freedom: int) -> float:
    """SciPy would be a large dependency for this. With t = √n·tan(a), the density is cosⁿ⁻¹(a)."""
    angles = np.linspace(0, math.pi / 2, 1 << 17)
    density = np.cos(angles) ** (freedom - 1)
    mass = np.cumsum(density) - (density + density[0]) / 2  # by trapezoids
    return math.sqrt(freedom) * math.tan(np.interp(LEVEL * mass[-1], mass, angles))
