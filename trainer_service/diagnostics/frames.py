"""A few frames of each camera, for TensorBoard and for whoever watches the run."""

import io
import math
from collections.abc import Iterator

import numpy as np
from PIL import Image

from trainer_service.core.arrays import Array
from trainer_service.core.fragment import Fragment, RowKind
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.stats.run_stats import Frames
from trainer_service.core.trajectories import Trajectories
from trainer_service.diagnostics.experience import Experience

_FRAMES = 4
_MAX_SIDE = 256
_RGB = 3
_DIVIDER_GREY = 128


def sample_frames(experience: Experience, trajectories: Trajectories) -> dict[str, Array]:
    """Lay frames of each image sensor side by side: bytes, [1 or 3, height, width], by tag."""
    rows = trajectories.decision[np.linspace(0, len(trajectories) - 1, _FRAMES).astype(int)]
    # `named_sensors` leaves out the sensors that have no values.
    observations = [readings for readings in trajectories.rows.observations if readings[0].size]
    strips = {}
    for (name, sensor, _), readings in zip(experience.named_sensors(), observations, strict=True):
        if sensor.is_image:
            strips[f"Sensors/{name}"] = _strip(readings[rows])
    return strips


def newest_frames(spec: BehaviorSpec, fragment: Fragment) -> Iterator[Frames]:
    """Yield each image sensor's frames at the fragment's last decisions."""
    rows = np.flatnonzero(fragment.kind == RowKind.DECISION)[-_FRAMES:]
    for sensor, readings in zip(spec.observations, fragment.observations, strict=True):
        if sensor.is_image and len(rows):
            strip = _strip(readings[rows])
            file = io.BytesIO()
            pixels = strip[0] if len(strip) == 1 else strip.transpose(1, 2, 0)
            Image.fromarray(pixels).save(file, "PNG")
            yield Frames(spec.name, sensor.name, file.getvalue())


def _strip(images: Array) -> Array:
    """Lay images, [N, channels, height, width], side by side with a grey line between them."""
    stride = math.ceil(max(images.shape[2:]) / _MAX_SIDE)
    frames = images[:, :, ::stride, ::stride]
    if frames.dtype != np.uint8:
        frames = (255 * frames.clip(0, 1)).astype(np.uint8)
    divided = np.pad(frames, [(0, 0), (0, 0), (0, 0), (0, 1)], constant_values=_DIVIDER_GREY)
    strip: Array = np.concatenate(divided, axis=2)[..., :-1]
    if len(strip) % _RGB == 0:
        return strip[-_RGB:]  # A stack's newest frame is last.
    merged: Array = strip.max(axis=0, keepdims=True)  # A grid has a channel for each tag.
    return merged
