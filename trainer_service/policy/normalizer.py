"""Running standardisation of observations."""

from collections.abc import Iterator, Sequence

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


class _Brightness(nn.Module):
    """Brings an image to 0..1. Only Unity's own inference gives it as that already."""

    def forward(self, images: Tensor) -> Tensor:
        return images.float() / 255 if images.dtype == torch.uint8 else images


class Normalizer(nn.Module):
    """Scales 8-bit images, flattens tables and, if enabled, standardises vectors and tables."""

    def __init__(self, sensors: Sequence[ObservationSpec], *, enabled: bool) -> None:
        """Start at mean 0 and deviation 1.

        Args:
            sensors: In the order of the observations.
            enabled: The `normalize` setting.
        """
        super().__init__()
        self.sensors = nn.ModuleList()
        self._table_sizes = {i: sensor.size for i, sensor in enumerate(sensors) if sensor.is_table}
        for sensor in sensors:
            if enabled and sensor.is_flat and sensor.size:
                self.sensors.append(_Moments((sensor.size,)))
            else:
                self.sensors.append(_Brightness() if sensor.is_8_bit else nn.Identity())

    def forward(self, observations: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Turn raw observations into a network's inputs.

        Args:
            observations: [B, *shape] for each sensor.
        """
        return tuple(sensor(readings) for sensor, readings in self._pair(observations))

    def absorb(self, observations: Sequence[Tensor], rows: Tensor | None = None) -> None:
        """Fold observations into the statistics.

        Args:
            observations: Raw, [R, *shape] for each sensor.
            rows: Which of them count, if not all.
        """
        for sensor, readings in self._pair(observations):
            if isinstance(sensor, _Moments):
                sensor.absorb(readings if rows is None else readings[rows])

    def _pair(self, observations: Sequence[Tensor]) -> Iterator[tuple[nn.Module, Tensor]]:
        for index, (sensor, readings) in enumerate(zip(self.sensors, observations, strict=True)):
            size = self._table_sizes.get(index)
            yield sensor, readings if size is None else readings.reshape(-1, size)
