"""Running standardisation of observations."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainer_service.core.specs import ObservationSpec

_LIMIT = 5.0  # standard deviations


class _Moments(nn.Module):
    """One sensor's mean and deviation. They start from one imaginary sample, as in ML-Agents."""

    count: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("count", torch.ones((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))

    def forward(self, readings: Tensor) -> Tensor:
        return ((readings - self.mean) / self.std).clamp(-_LIMIT, _LIMIT)

    def absorb(self, readings: Tensor) -> None:
        """Merge in a batch by the pairwise rule of Chan, Golub and LeVeque."""
        variance, mean = torch.var_mean(readings, dim=0, correction=0)
        total = self.count + len(readings)
        old, new = self.count / total, len(readings) / total
        shift = mean - self.mean
        self.std.copy_((old * self.std**2 + new * variance + old * new * shift**2).sqrt())
        self.mean.add_(new * shift)
        self.count.copy_(total)


class Normalizer(nn.Module):
    """Standardises each sensor by all that it has read so far, or does nothing if disabled."""

    def __init__(self, sensors: Sequence[ObservationSpec], *, enabled: bool) -> None:
        """Start at mean 0 and deviation 1.

        Args:
            sensors: In the order of the observations.
            enabled: The `normalize` setting.
        """
        super().__init__()
        self.sensors = nn.ModuleList(
            _Moments(sensor.shape) if enabled and all(sensor.shape) else nn.Identity()
            for sensor in sensors
        )

    def forward(self, observations: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Turn raw observations into a network's inputs.

        Args:
            observations: [B, *shape] for each sensor.
        """
        return tuple(
            sensor(readings) for sensor, readings in zip(self.sensors, observations, strict=True)
        )

    def absorb(self, observations: Sequence[Tensor]) -> None:
        """Fold observations into the statistics.

        Args:
            observations: Raw, [B, *shape] for each sensor.
        """
        for sensor, readings in zip(self.sensors, observations, strict=True):
            if isinstance(sensor, _Moments):
                sensor.absorb(readings)
