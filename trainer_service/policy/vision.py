"""The encoders of images, by `vis_encode_type`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trainer_service.core import plugins
from trainer_service.core.errors import CorralError
from trainer_service.core.specs import ObservationSpec
from trainer_service.policy.layers import linear


class _Convolution(NamedTuple):
    channels: int
    kernel: int
    stride: int


class _Design(NamedTuple):
    layers: Callable[[int], list[nn.Module]]  # from the image's channels
    least_side: int  # pixels
    last_activation: Callable[[], nn.Module] = nn.LeakyReLU


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.layers = nn.Sequential(nn.SiLU(), first, nn.SiLU(), second)

    def forward(self, maps: Tensor) -> Tensor:
        change: Tensor = self.layers(maps)
        return maps + change


def _plain(convolutions: list[tuple[int, int, int]], channels: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for each in map(_Convolution._make, convolutions):
        layers += [nn.Conv2d(channels, each.channels, each.kernel, each.stride), nn.LeakyReLU()]
        channels = each.channels
    return layers


def _resnet(channels: int) -> list[nn.Module]:
    """IMPALA's large network (arXiv 1802.01561, figure 3)."""
    layers: list[nn.Module] = []
    for width in (16, 32, 32):
        layers += [nn.Conv2d(channels, width, 3, padding=1), nn.MaxPool2d(3, stride=2)]
        layers += [_ResidualBlock(width), _ResidualBlock(width)]
        channels = width
    return [*layers, nn.SiLU()]


_DESIGNS = {
    "simple": _Design(partial(_plain, [(16, 8, 4), (32, 4, 2)]), least_side=20),
    "nature_cnn": _Design(partial(_plain, [(32, 8, 4), (64, 4, 2), (64, 3, 1)]), least_side=36),
    "resnet": _Design(_resnet, least_side=15, last_activation=nn.ReLU),
    "match3": _Design(partial(_plain, [(35, 3, 1), (144, 3, 1)]), least_side=5),
    "fully_connected": _Design(partial(_plain, []), least_side=1),
}


class ImageEncoder(nn.Module):
    """Convolutions, if any, and then one dense layer."""

    def __init__(self, sensor: ObservationSpec, design: str, width: int) -> None:
        """Build the layers.

        Args:
            sensor: A camera or a grid.
            design: A `vis_encode_type`.
            width: H.

        Raises:
            CorralError: The image is too small for the design.
        """
        super().__init__()
        channels, *sides = sensor.shape
        layers, least_side, last_activation = _DESIGNS[design]
        if min(sides) < least_side:
            fitting = [name for name, each in _DESIGNS.items() if each.least_side <= min(sides)]
            raise CorralError(
                f"The sensor {sensor.name!r} is {sides[1]} by {sides[0]} pixels, and "
                f"vis_encode_type {design} needs at least {least_side} each way. Enlarge it, or "
                f"use {' or '.join(fitting)}. A reward signal has network_settings of its own."
            )
        self.convolutions = nn.Sequential(*layers(channels))
        with torch.no_grad():
            self._flat_size = self.convolutions(torch.zeros(1, *sensor.shape)).numel()
        self.dense = nn.Sequential(linear(self._flat_size, width, gain=1.41), last_activation())

    def forward(self, images: Tensor) -> Tensor:
        """Compute features, [B, H].

        Args:
            images: [B, channels, height, width].
        """
        features: Tensor = self.dense(self.convolutions(images).reshape(-1, self._flat_size))
        return features


def build_image_encoder(sensor: ObservationSpec, design: str, width: int) -> nn.Module:
    """Make an `ImageEncoder`, or a plugin's.

    Args:
        sensor: A camera or a grid.
        design: A `vis_encode_type`.
        width: H.
    """
    if design in _DESIGNS:
        return ImageEncoder(sensor, design, width)
    encoder: nn.Module = plugins.ENCODERS.make(design, sensor.shape, width)
    with torch.no_grad():
        if (shape := list(encoder(torch.zeros(2, *sensor.shape)).shape)) != [2, width]:
            raise CorralError(
                f"The encoder {design!r} turns 2 images into {shape}, not [2, {width}]."
            )
    return encoder
