"""A mean with its confidence interval."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np

LEVEL = 0.95


class Estimate(NamedTuple):
    """A mean with Student's t interval, which needs two or more independent samples."""

    mean: float
    low: float | None
    high: float | None
    samples: int


def estimate(values: Sequence[float]) -> Estimate:
    """Return the mean of one or more values, with its confidence interval."""
    mean, count = fmean(values), len(values)
    if count == 1:
        return Estimate(mean, None, None, count)
    margin = _critical_t(count - 1) * stdev(values) / math.sqrt(count)
    return Estimate(mean, mean - margin, mean + margin, count)


def _critical_t(degrees_of_freedom: int) -> float:
    """Return the two-sided critical value of Student's t, without depending on SciPy.

    With n degrees of freedom and t = √n·tan(a), the density of a is proportional to cosⁿ⁻¹(a).
    """
    angles = np.linspace(0, math.pi / 2, 1 << 17)
    density = np.cos(angles) ** (degrees_of_freedom - 1)
    mass = np.cumsum(density) - (density + density[0]) / 2  # by trapezoids
    return math.sqrt(degrees_of_freedom) * math.tan(np.interp(LEVEL * mass[-1], mass, angles))
