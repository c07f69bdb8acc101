"""Image encoders, by `vis_encode_type`."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainer_service.config.network import MIN_IMAGE_SIDES
from trainer_service.core import plugins
from trainer_service.core.errors import CorralError
from trainer_service.core.specs import ObservationSpec
from trainer_service.policy.layers import linear


class _Architecture(NamedTuple):
    layers: Callable[[int], list[nn.Module]]  # from the image's channels
    last_activation: Callable[[], nn.Module] = nn.LeakyReLU


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        first = nn.Conv2d(channels, channels, 3, padding=1)
        second = nn.Conv2d(channels, channels, 3, padding=1)
        self.layers = nn.Sequential(nn.SiLU(), first, nn.SiLU(), second)

    def forward(self, maps: Tensor) -> Tensor:
        change: Tensor = self.layers(maps)
        return maps + change


def _conv_layers(convolutions: list[tuple[int, int, int]], channels: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for width, kernel, stride in convolutions:
        layers += [nn.Conv2d(channels, width, kernel, stride), nn.LeakyReLU()]
        channels = width
    return layers


def _resnet(channels: int) -> list[nn.Module]:
    """IMPALA's large network (arXiv 1802.01561, figure 3)."""
    layers: list[nn.Module] = []
    for width in (16, 32, 32):
        layers += [nn.Conv2d(channels, width, 3, padding=1), nn.MaxPool2d(3, stride=2)]
        layers += [_ResidualBlock(width), _ResidualBlock(width)]
        channels = width
    return [*layers, nn.SiLU()]


_ARCHITECTURES = {
    "simple": _Architecture(partial(_conv_layers, [(16, 8, 4), (32, 4, 2)])),
    "nature_cnn": _Architecture(partial(_conv_layers, [(32, 8, 4), (64, 4, 2), (64, 3, 1)])),
    "resnet": _Architecture(_resnet, last_activation=nn.ReLU),
    "match3": _Architecture(partial(_conv_layers, [(35, 3, 1), (144, 3, 1)])),
    "fully_connected": _Architecture(partial(_conv_layers, [])),
}
_SMALL_GRID = _Architecture(partial(_conv_layers, [(16, 3, 1), (16, 3, 1)]))
_MIN_SMALL_GRID_SIDE = 8  # Of a smaller board, these convolutions would leave too few values.


def _architecture(encoder_type: str, side: int) -> _Architecture:
    """Look up an encoder type. `auto` chooses by the image's shorter side."""
    if encoder_type != "auto":
        return _ARCHITECTURES[encoder_type]
    if side >= MIN_IMAGE_SIDES["simple"]:
        return _ARCHITECTURES["simple"]
    if side >= _MIN_SMALL_GRID_SIDE:
        return _SMALL_GRID
    return _ARCHITECTURES["fully_connected"]


images_per_piece = ContextVar[int | None]("images_per_piece", default=None)
"""If a thread sets this, its encoders trade time for memory, with the same results.

Each then takes this many images at a time, and recomputes its activations in the backward pass.
"""


class ImageEncoder(nn.Module):
    """Convolutions, if any, and then one dense layer."""

    def __init__(self, sensor: ObservationSpec, encoder_type: str, width: int) -> None:
        """Build the layers for a camera or grid sensor.

        Raises:
            CorralError: The image is too small for the encoder type.
        """
        super().__init__()
        channels, *sides = sensor.shape
        layers, last_activation = _architecture(encoder_type, min(sides))
        min_side = MIN_IMAGE_SIDES[encoder_type]
        if min(sides) < min_side:
            fitting = [name for name, side in MIN_IMAGE_SIDES.items() if side <= min(sides)]
            raise CorralError(
                f"The sensor {sensor.name!r} is {sides[1]} by {sides[0]} pixels, and "
                f"vis_encode_type {encoder_type} needs at least {min_side} each way. Enlarge it, "
                f"or use {' or '.join(fitting)}. A reward signal has network_settings of its own."
            )
        self.convolutions = nn.Sequential(*layers(channels))
        with torch.no_grad():
            self._flat_size = self.convolutions(torch.zeros(1, *sensor.shape)).numel()
        self.dense = nn.Sequential(linear(self._flat_size, width, gain=1.41), last_activation())

    def forward(self, images: Tensor) -> Tensor:
        """Map images, [B, channels, height, width], to features, [B, H]."""
        piece_size = images_per_piece.get()
        if piece_size is None:
            return self._encode(images)
        pieces = images.split(piece_size)
        return torch.cat([checkpoint(self._encode, each, use_reentrant=False) for each in pieces])

    def _encode(self, images: Tensor) -> Tensor:
        features: Tensor = self.dense(self.convolutions(images).reshape(-1, self._flat_size))
        return features


def build_image_encoder(sensor: ObservationSpec, encoder_type: str, width: int) -> nn.Module:
    """Build the built-in or plugin encoder that a `vis_encode_type` names."""
    if encoder_type in MIN_IMAGE_SIDES:
        return ImageEncoder(sensor, encoder_type, width)
    encoder: nn.Module = plugins.ENCODERS.make(encoder_type, sensor.shape, width)
    with torch.no_grad():
        shape = list(encoder(torch.zeros(2, *sensor.shape)).shape)
    if shape != [2, width]:
        raise CorralError(
            f"The encoder {encoder_type!r} turns 2 images into {shape}, not [2, {width}]."
        )
    return encoder
