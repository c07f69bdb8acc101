"""Decoding of one sensor's observations, from floats or PNG files."""

import io
import math
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
from PIL import Image

from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.specs import ObservationSpec
from trainer_service.core.unity_package import UnityPackage
from trainer_service.messages.generated import exchange_pb2 as pb

PNG = 1  # the compression type
# The flags of a dimension property. A property of 0 is unspecified.
PLAIN = 1
_SPATIAL = 2
VARIABLE_SIZE = 4
CHANNELS_FIRST = [PLAIN, _SPATIAL, _SPATIAL]
_CHANNELS_LAST = [_SPATIAL, _SPATIAL, PLAIN]
_CAMERA_NAME = re.compile("(?!.*-OneHot).*(cam|render|visual)", re.IGNORECASE)
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_RGB = 3
_NOT_SQUARE = (
    " Unity swaps the width and the height of a Grid Sensor that is not square. "
    "Give its Grid Size the same X and Z."
)
_SAME_SENSORS = " All agents of a behavior must have the same sensors."
# Pillow inflates without the GIL, but for a small image most of its time is Python's.
_MIN_PIXELS_FOR_THREADS = 128 * 128
_DECODER_THREADS = 4


@cache
def _decoder_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_DECODER_THREADS, "png")


class SensorReader:
    """Decodes one sensor. Images come out channels first, whatever the player's version."""

    def __init__(self, first: pb.Observation, package: UnityPackage) -> None:
        """Infer the sensor's spec from the observation `first`.

        Raises:
            CorralError: The sensor's shape or channel mapping is not supported.
        """
        shape = tuple(first.shape)
        properties = list(first.dimension_properties)
        is_png = first.compression == PNG
        if len(shape) == 3 and not _is_channels_first(properties, package):
            height, width, channels = shape
            shape = (channels, height, width)
        is_table = not is_png and _is_table(len(shape), properties)
        self.spec = ObservationSpec(first.name, shape, first.is_goal, is_png, is_table)
        self._is_interleaved = len(shape) == 3 and package.image_order == "hwc"
        self._source_planes = self._find_source_planes(first.channel_mapping) if is_png else []
        self._may_be_stacked = bool(first.channel_mapping)
        # A grey camera and a grid of one channel describe themselves alike. The camera's value is
        # the mean of three colours, but the grid's is the red plane, and it never uses the others.
        self._is_camera = bool(_CAMERA_NAME.match(first.name[:256]))

    def read(self, readings: Sequence[pb.Observation]) -> Array:
        """Decode one observation for each agent or record, [R, *shape].

        Raises:
            CorralError: An observation is damaged, or does not match the spec.
        """
        if self.spec.is_8_bit:
            return self._read_images(readings)

        packed = [reading.floats.packed for reading in readings]
        if wrong_sizes := set(map(len, packed)) - {self.spec.nbytes}:
            raise self._mismatch(f"{min(wrong_sizes) // 4} floats", _SAME_SENSORS)
        floats = np.frombuffer(b"".join(packed), "<f4")
        if self._is_interleaved:
            channels, height, width = self.spec.shape
            return floats.reshape(-1, height, width, channels).transpose(0, 3, 1, 2).copy()
        return floats.reshape(len(readings), *self.spec.shape)

    def _read_images(self, readings: Sequence[pb.Observation]) -> Array:
        images = np.empty((len(readings), *self.spec.shape), np.uint8)
        files = [reading.compressed for reading in readings]
        is_large = math.prod(self.spec.shape[1:]) >= _MIN_PIXELS_FOR_THREADS
        if is_large and len(readings) > 1:
            # Reading the results waits for the threads, and raises their errors.
            list(_decoder_pool().map(self._decode_image, files, images))
        else:
            for compressed, image in zip(files, images, strict=True):
                self._decode_image(compressed, image)
        return images

    def _find_source_planes(self, mapping: Sequence[int]) -> list[list[int]]:
        """List, for each channel, the planes of the PNG files that are averaged into it."""
        channels = self.spec.shape[0]
        if not mapping:  # A grey camera still sends red, green and blue.
            return [[0, 1, 2]] if channels == 1 else [[plane] for plane in range(channels)]
        if len(mapping) < channels or set(mapping) - {-1} != set(range(channels)):
            raise self._mismatch(f"the channel mapping {mapping[:64]}")
        sources: list[list[int]] = [[] for _ in range(channels)]
        for plane, channel in enumerate(mapping):
            if channel >= 0:
                sources[channel].append(plane)
        return sources

    def _decode_image(self, compressed: bytes, image: Array) -> None:
        """Fill `image` from concatenated PNG files, each of which has three planes."""
        last_plane = max(map(max, self._source_planes))
        needed = last_plane // _RGB + 1
        files = compressed.split(_PNG_SIGNATURE)[1:]
        planes = [plane for file in files[:needed] for plane in self._decode_png(file)]
        missing = needed * _RGB - len(planes)
        if missing:
            # A stack starts with its empty slots. Up to package 4.0.3 each is one black file,
            # however many files a full slot has.
            starts_with_black_file = bool(planes) and not np.any(planes[:_RGB])
            if not (self._may_be_stacked and starts_with_black_file):
                raise self._mismatch(f"{len(files)} PNG file(s) instead of {needed}", _SAME_SENSORS)
            planes = [planes[0]] * missing + planes
        for channel, (red, *others) in zip(image, self._source_planes, strict=True):
            if others and self._detect_camera([planes[source] for source in others]):
                channel[:] = np.mean([planes[source] for source in (red, *others)], axis=0).round()
            else:
                channel[:] = planes[red]

    def _detect_camera(self, green_and_blue: Sequence[Array]) -> bool:
        """Whether the sensor is a camera, which is certain once it has used green or blue."""
        if not self._is_camera and np.any(green_and_blue):
            self._is_camera = True
        return self._is_camera

    def _decode_png(self, file: bytes) -> Array:
        _, height, width = self.spec.shape
        try:
            png = Image.open(io.BytesIO(_PNG_SIGNATURE + file), formats=["PNG"])
            if png.size != (width, height):  # Known before any pixel is decoded.
                description = f"a PNG file {png.width} wide and {png.height} high"
                is_swapped = png.size == (height, width)
                raise self._mismatch(description, _NOT_SQUARE if is_swapped else _SAME_SENSORS)
            return np.asarray(png.convert("RGB")).transpose(2, 0, 1)
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            raise self._mismatch("a damaged PNG file") from None

    def _mismatch(self, description: str, advice: str = "") -> CorralError:
        return CorralError(
            f"The sensor {self.spec.name!r} has the shape {self.spec.describe()}, "
            f"but one of its readings has {description}.{advice}"
        )


def _is_channels_first(properties: list[int], package: UnityPackage) -> bool:
    if properties == CHANNELS_FIRST:
        return True
    return package.has_channels_first and properties != _CHANNELS_LAST


def _is_table(rank: int, properties: Sequence[int]) -> bool:
    """Whether a sensor of two or three dimensions is neither a buffer nor an image."""
    if rank == 2:
        is_buffer = bool(properties) and bool(properties[0] & VARIABLE_SIZE)
        return not is_buffer
    # Packages before 1.8 specify no properties, even for a camera.
    return rank == 3 and any(properties) and not any(each & _SPATIAL for each in properties)
