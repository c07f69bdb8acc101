"""From one step's observations to features: the network that every learned part starts with."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainer_service.config.network import NetworkSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.specs import BehaviorSpec
from trainer_service.policy import attention
from trainer_service.policy.layers import HyperLinear, linear
from trainer_service.policy.vision import ImageEncoder

_VECTOR, _BUFFER, _IMAGE = 1, 2, 3  # a sensor's rank


class Body(nn.Module):
    """Encodes each sensor, joins the encodings, and passes them through layers with Swish."""

    def __init__(self, spec: BehaviorSpec, settings: NetworkSettings, extra_size: int = 0) -> None:
        """Build the layers.

        Args:
            spec: Gives the sensors.
            settings: Gives the depth, the width, and the treatment of images and goals.
            extra_size: The width of one more input, such as an action.

        Raises:
            CorralError: There is nothing to observe, or a sensor does not suit the settings.
        """
        super().__init__()
        self.width = settings.hidden_units
        sensors = dict(enumerate(spec.observations))
        self.images = nn.ModuleDict(
            {
                str(i): ImageEncoder(sensor, settings.vis_encode_type, self.width)
                for i, sensor in sensors.items()
                if len(sensor.shape) == _IMAGE
            }
        )
        self._buffers_at = [i for i, sensor in sensors.items() if len(sensor.shape) == _BUFFER]
        widths = {
            i: sensor.shape[0] if len(sensor.shape) == _VECTOR else self.width
            for i, sensor in sensors.items()
            if i not in self._buffers_at
        }
        self._others_at = list(widths)
        encoded = sum(widths.values())
        self.attention = None
        if self._buffers_at:
            buffers = [sensors[i] for i in self._buffers_at]
            self.attention = attention.EntityAttention(buffers, encoded)
            encoded += attention.WIDTH
        if encoded == 0:
            raise CorralError(
                f"The behavior {spec.name!r} observes nothing. In Unity, add a sensor or set the "
                "Vector Observation Space Size."
            )

        is_hyper = settings.goal_conditioning_type == "hyper"
        self._goals_at = [i for i in widths if is_hyper and sensors[i].is_goal and widths[i]]
        inputs = [encoded + extra_size, *[self.width] * (settings.num_layers - 1)]
        self.conditioned = None
        if self._goals_at:
            goal_size = sum(widths[i] for i in self._goals_at)
            self.conditioned = HyperLinear(inputs.pop(), self.width, goal_size)
        self.layers = nn.ModuleList(linear(size, self.width, gain=1.0) for size in inputs)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        """Compute features, [B, H].

        Args:
            inputs: Normalised observations, [B, *shape] for each sensor, and then the extra input
                if there is one.
        """
        encodings = list(inputs)
        for index, encoder in self.images.items():
            encodings[int(index)] = encoder(inputs[int(index)])
        parts = [encodings[i] for i in self._others_at]
        if self.attention is not None:
            parts.append(self.attention([inputs[i] for i in self._buffers_at], parts))
        extra = inputs[len(self._others_at) + len(self._buffers_at) :]

        features = torch.cat([*parts, *extra], dim=1)
        for layer in self.layers:
            features = nn.functional.silu(layer(features))
        if self.conditioned is not None:
            goal = torch.cat([encodings[i] for i in self._goals_at], dim=1)
            features = nn.functional.silu(self.conditioned(features, goal))
        return features
