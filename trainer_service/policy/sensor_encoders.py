"""Encoding each of an agent's sensors, and joining the encodings."""

from collections.abc import Sequence

from torch import Tensor, nn

from trainer_service.config.network import NetworkSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.specs import BehaviorSpec
from trainer_service.policy import attention
from trainer_service.policy.vision import build_image_encoder


class SensorEncoders(nn.Module):
    """Passes vectors through, encodes each image, and pools all buffer sensors by attention.

    Attributes:
        widths: The width of each encoding, by sensor index, except for buffer sensors.
        encoded_size: The total width of the encodings, including the attention's.
    """

    def __init__(self, spec: BehaviorSpec, settings: NetworkSettings) -> None:
        """Build the encoders.

        Raises:
            CorralError: There is nothing to observe, or a sensor does not suit the settings.
        """
        super().__init__()
        sensors = dict(enumerate(spec.observations))
        width = settings.hidden_units
        self.images = nn.ModuleDict(
            {
                str(i): build_image_encoder(sensor, settings.vis_encode_type, width)
                for i, sensor in sensors.items()
                if sensor.is_image
            }
        )
        self._buffer_indices = [i for i, sensor in sensors.items() if sensor.is_buffer]
        self.widths = {
            i: sensor.size if sensor.is_flat else width
            for i, sensor in sensors.items()
            if i not in self._buffer_indices
        }
        self.encoded_size = sum(self.widths.values())
        self.attention = None
        if self._buffer_indices:
            buffers = [sensors[i] for i in self._buffer_indices]
            self.attention = attention.EntityAttention(buffers, self.encoded_size)
            self.encoded_size += attention.WIDTH
        if self.encoded_size == 0:
            raise CorralError(
                f"The behavior {spec.name!r} observes nothing. In Unity, add a sensor or set the "
                "Vector Observation Space Size."
            )

    def encode(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the encodings in the order of `widths`, and then the attention's, each [B, any].

        Args:
            inputs: Normalised observations, [B, *shape] for each sensor.
        """
        encodings = {i: inputs[i] for i in self.widths}
        for index, encoder in self.images.items():
            encodings[int(index)] = encoder(inputs[int(index)])
        parts = list(encodings.values())
        if self.attention is not None:
            parts.append(self.attention([inputs[i] for i in self._buffer_indices], parts))
        return parts
