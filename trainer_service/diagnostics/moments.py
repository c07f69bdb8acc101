"""The running range, mean and deviation of each of several values."""

from typing import NamedTuple, Self

import numpy as np

from trainer_service.core.arrays import Array

MEMORY_STEPS = 10_000
"""Means and deviations follow about this many of the latest steps."""


class Moments(NamedTuple):
    """Each array has an element for each of V values. `low` and `high` cover all steps."""

    low: Array
    high: Array
    mean: Array
    variance: Array

    @classmethod
    def of(cls, samples: Array) -> Self:
        """Measure samples, [R, V]."""
        values = samples.astype(float)
        mean = values.mean(axis=0)
        variance = ((values - mean) ** 2).mean(axis=0)
        return cls(values.min(axis=0), values.max(axis=0), mean, variance)

    def merged_with(self, newer: Self, weight: float) -> Self:
        """Combine with newer moments, which get the share `weight` of the mean and variance."""
        shift = newer.mean - self.mean
        return type(self)(
            np.minimum(self.low, newer.low),
            np.maximum(self.high, newer.high),
            self.mean + weight * shift,
            (1 - weight) * (self.variance + weight * shift**2) + weight * newer.variance,
        )

    def widened_by(self, samples: Array) -> Self:
        """Extend only the range to more samples, [R, V]."""
        low = samples.min(axis=0)
        high = samples.max(axis=0)
        return self._replace(low=np.minimum(self.low, low), high=np.maximum(self.high, high))

    @property
    def magnitude(self) -> Array:
        """The root mean square."""
        magnitude: Array = np.sqrt(self.variance + self.mean**2)
        return magnitude
