"""A few frames of each camera, for TensorBoard."""

import numpy as np

from trainer_service.core.arrays import Array
from trainer_service.core.trajectories import Trajectories
from trainer_service.diagnostics.experience import Experience

_FRAMES, _MAX_SIDE, _RGB = 4, 256, 3


def sample_frames(experience: Experience, trajectories: Trajectories) -> dict[str, Array]:
    """Lay frames of each image sensor side by side: bytes, [1 or 3, height, width], by tag."""
    rows = trajectories.decision[np.linspace(0, len(trajectories) - 1, _FRAMES).astype(int)]
    with_values = (each for each in trajectories.rows.observations if each[0].size)
    strips = {}
    for (name, sensor, _), readings in zip(experience.named_sensors(), with_values, strict=True):
        if sensor.is_image:
            stride = -(-max(sensor.shape[1:]) // _MAX_SIDE)
            strip = np.concatenate(readings[rows, :, ::stride, ::stride], axis=2)
            if not sensor.is_8_bit:
                strip = (255 * strip.clip(0, 1)).astype(np.uint8)
            # A stack's newest frame is last. A grid has a channel for each tag.
            is_colour = len(strip) % _RGB == 0
            strips[f"Sensors/{name}"] = strip[-_RGB:] if is_colour else strip.max(0, keepdims=True)
    return strips
