"""One sensor's readings, from any of the forms in which Unity sends them."""

import io
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.specs import ImageOrder, ObservationSpec
from trainer_service.messages.generated import exchange_pb2 as pb

PNG = 1  # the compression type
CHANNELS_FIRST, _CHANNELS_LAST = [1, 2, 2], [2, 2, 1]  # dimension properties
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_RGB = 3
# Pillow inflates without the GIL, but for a small image most of its time is Python's.
_LEAST_PIXELS_FOR_THREADS, _DECODER_THREADS = 128 * 128, 4


@cache
def _decoders() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_DECODER_THREADS, "png")


class ImageConventions(NamedTuple):
    """What a message does not say of its images.

    Attributes:
        channels_first: How to read a shape whose dimension properties are silent. Release 21 of
            ML-Agents moved the channels to the front.
        order: Of uncompressed floats.
    """

    channels_first: bool = False
    order: ImageOrder = "hwc"


class SensorReader:
    """Decodes one sensor. Images come out channels first, whatever the player's version."""

    def __init__(self, first: pb.Observation, conventions: ImageConventions) -> None:
        """Learn the sensor from one reading.

        Args:
            first: Any agent's.
            conventions: The player's.

        Raises:
            CorralError: No network could take it.
        """
        shape, properties = tuple(first.shape), list(first.dimension_properties)
        is_png = first.compression == PNG
        is_first = conventions.channels_first and properties != _CHANNELS_LAST
        if len(shape) == 3 and not (is_first or properties == CHANNELS_FIRST):
            shape = (shape[2], shape[0], shape[1])
        self.spec = ObservationSpec(first.name, shape, first.is_goal, is_8_bit=is_png)
        self._is_interleaved = len(shape) == 3 and conventions.order == "hwc"
        self._sources = self._find_sources(first.channel_mapping) if is_png else []

    def read(self, readings: Sequence[pb.Observation]) -> Array:
        """Decode many readings, [R, *shape].

        Args:
            readings: One from each agent or record.

        Raises:
            CorralError: One is damaged, or unlike the first.
        """
        if self.spec.is_8_bit:
            images = np.empty((len(readings), *self.spec.shape), np.uint8)
            is_large = math.prod(self.spec.shape[1:]) >= _LEAST_PIXELS_FOR_THREADS
            each = _decoders().map if is_large and len(readings) > 1 else map
            list(each(self._decode, [reading.compressed for reading in readings], images))
            return images

        packed = [reading.floats.packed for reading in readings]
        if odd := set(map(len, packed)) - {self.spec.nbytes}:
            raise self._unlike(f"{min(odd) // 4} floats")
        floats = np.frombuffer(b"".join(packed), "<f4")
        if self._is_interleaved:
            channels, height, width = self.spec.shape
            return floats.reshape(-1, height, width, channels).transpose(0, 3, 1, 2).copy()
        return floats.reshape(len(readings), *self.spec.shape)

    def _find_sources(self, mapping: Sequence[int]) -> list[list[int]]:
        """List, for each channel, the planes of the PNG files that are averaged into it."""
        channels = self.spec.shape[0]
        if not mapping:  # A grey camera still sends red, green and blue.
            return [[0, 1, 2]] if channels == 1 else [[plane] for plane in range(channels)]
        if len(mapping) < channels or set(mapping) - {-1} != set(range(channels)):
            raise self._unlike(f"the channel mapping {mapping[:64]}")
        sources: list[list[int]] = [[] for _ in range(channels)]
        for plane, channel in enumerate(mapping):
            if channel >= 0:
                sources[channel].append(plane)
        return sources

    def _decode(self, compressed: bytes, image: Array) -> None:
        """Fill an image from PNG files that lie end to end, three planes in each."""
        needed = max(map(max, self._sources)) // _RGB + 1
        files = compressed.split(_PNG_SIGNATURE)[1:]
        if len(files) < needed:
            raise self._unlike(f"{len(files)} PNG file(s) instead of {needed}")
        planes = [plane for file in files[:needed] for plane in self._planes(file)]
        for channel, sources in zip(image, self._sources, strict=True):
            if len(sources) == 1:
                channel[:] = planes[sources[0]]
            else:
                channel[:] = np.mean([planes[source] for source in sources], axis=0).round()

    def _planes(self, file: bytes) -> Array:
        _, height, width = self.spec.shape
        try:
            picture = Image.open(io.BytesIO(_PNG_SIGNATURE + file), formats=["PNG"])
            if picture.size != (width, height):  # Known before any pixel is decoded.
                raise self._unlike(f"a PNG file {picture.width} wide and {picture.height} high")
            return np.asarray(picture.convert("RGB")).transpose(2, 0, 1)
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            raise self._unlike("a damaged PNG file") from None

    def _unlike(self, found: str) -> CorralError:
        return CorralError(
            f"The sensor {self.spec.name!r} has the shape {self.spec.describe()}, "
            f"but one of its readings has {found}."
        )
