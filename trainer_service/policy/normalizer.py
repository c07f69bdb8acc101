"""Running standardisation of observations."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from trainer_service.core.specs import ObservationSpec

CLIP = 5.0  # standard deviations


class _RunningMeanStd(nn.Module):
    """Each entry's running statistics. As in ML-Agents, they start from one imaginary sample.

    Attributes:
        count: The sensor's samples.
        skipped: For each entry, how many of those came before it was added.
    """

    count: Tensor
    skipped: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("count", torch.ones((), dtype=torch.int64))
        self.register_buffer("skipped", torch.zeros(shape, dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))

    def forward(self, readings: Tensor) -> Tensor:
        return ((readings - self.mean) / self.std).clamp(-CLIP, CLIP)

    def absorb(self, readings: Tensor) -> None:
        """Merge in a batch by the pairwise rule of Chan, Golub and LeVeque."""
        variance, mean = torch.var_mean(readings, dim=0, correction=0)
        is_new = (self.mean == 0) & (self.std == 1)
        self.skipped.copy_(torch.where(is_new, self.count - 1, self.skipped))
        count = self.count - self.skipped
        total = count + len(readings)
        old_share = count / total
        new_share = len(readings) / total
        shift = mean - self.mean
        within = old_share * self.std**2 + new_share * variance
        between = old_share * new_share * shift**2
        self.std.copy_((within + between).sqrt())
        self.mean.add_(new_share * shift)
        self.count.add_(len(readings))


class _PixelScaler(nn.Module):
    """Scales 8-bit images to 0..1. Float images, which Unity's inference gives, are unchanged."""

    def forward(self, images: Tensor) -> Tensor:
        return images.float() / 255 if images.dtype == torch.uint8 else images


class Normalizer(nn.Module):
    """Scales 8-bit images, flattens tables and, if enabled, standardises vectors and tables."""

    def __init__(self, sensors: Sequence[ObservationSpec], *, enabled: bool) -> None:
        super().__init__()
        self.sensors = nn.ModuleList()
        self._table_sizes = {i: sensor.size for i, sensor in enumerate(sensors) if sensor.is_table}
        for sensor in sensors:
            if enabled and sensor.is_flat and sensor.size:
                self.sensors.append(_RunningMeanStd((sensor.size,)))
            else:
                self.sensors.append(_PixelScaler() if sensor.is_8_bit else nn.Identity())

    def forward(self, observations: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Turn raw observations, [B, *shape] for each sensor, into a network's inputs."""
        return tuple(sensor(readings) for sensor, readings in self._with_sensors(observations))

    def absorb(self, observations: Sequence[Tensor], rows: Tensor | None = None) -> None:
        """Update the statistics with raw observations, [R, *shape] each, or only some rows."""
        for sensor, readings in self._with_sensors(observations):
            if isinstance(sensor, _RunningMeanStd):
                sensor.absorb(readings if rows is None else readings[rows])

    def _with_sensors(self, observations: Sequence[Tensor]) -> Iterator[tuple[nn.Module, Tensor]]:
        for index, (sensor, readings) in enumerate(zip(self.sensors, observations, strict=True)):
            size = self._table_sizes.get(index)
            yield sensor, readings if size is None else readings.reshape(-1, size)
