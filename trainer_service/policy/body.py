"""The networks from observations to features, with which every learned part starts."""

from collections.abc import Sequence
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from trainer_service.config.network import NetworkSettings
from trainer_service.core.specs import BehaviorSpec
from trainer_service.policy.layers import HyperLinear, join_columns, layer_norm, linear
from trainer_service.policy.memory import Sequences, make_memory
from trainer_service.policy.sensor_encoders import SensorEncoders

uses_bf16 = ContextVar[bool]("uses_bf16", default=False)
"""If a thread sets this, its bodies compute in bfloat16. Weights, heads and losses stay float32."""


class Body(SensorEncoders):
    """Encodes each sensor, joins the encodings, and passes them through layers with Swish."""

    def __init__(self, spec: BehaviorSpec, settings: NetworkSettings, extra_size: int = 0) -> None:
        """Build the layers.

        Args:
            extra_size: The width of one more input, such as an action.

        Raises:
            CorralError: There is nothing to observe, or a sensor does not suit the settings.
        """
        super().__init__(spec, settings)
        self.width = settings.hidden_units
        self._num_sensors = len(spec.observations)
        self._has_layer_norm = settings.layer_norm
        is_hyper = settings.goal_conditioning_type == "hyper"
        self._goal_widths = {  # by position among the encodings
            position: width
            for position, (i, width) in enumerate(self.widths.items())
            if is_hyper and spec.observations[i].is_goal and width
        }
        inputs = [self.encoded_size + extra_size]  # the input width of each layer
        inputs += [self.width] * (settings.num_layers - 1)
        self.conditioned = None
        goal_size = sum(self._goal_widths.values())
        if goal_size:
            self.conditioned = HyperLinear(inputs.pop(), self.width, goal_size)
        layers = [linear(size, self.width, gain=1.0) for size in inputs]
        if settings.layer_norm and layers:
            # With no bias, the norm would hide how far the inputs are from zero.
            nn.init.normal_(layers[0].bias)
        self.layers = nn.ModuleList(layers)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        """Compute features, [B, H].

        Args:
            inputs: Normalised observations, [B, *shape] for each sensor, and then the extra input
                if there is one.
        """
        if not uses_bf16.get():
            return self._features(inputs)
        # A captured step could not see a cached copy of the weights go stale.
        with torch.autocast(inputs[0].device.type, torch.bfloat16, cache_enabled=False):
            return self._features(inputs).float()

    def _features(self, inputs: Sequence[Tensor]) -> Tensor:
        parts = self.encode(inputs)
        features = join_columns([*parts, *inputs[self._num_sensors :]])
        for layer in self.layers:
            features = self._activate(layer(features))
        if self.conditioned is not None:
            goal = torch.cat([parts[position] for position in self._goal_widths], dim=1)
            features = self._activate(self.conditioned(features, goal))
        return features

    def _activate(self, features: Tensor) -> Tensor:
        return nn.functional.silu(layer_norm(features) if self._has_layer_norm else features)


class Trunk(nn.Module):
    """A `Body` followed by an optional LSTM. Callers always pass memory: without an LSTM, M is 0.

    Attributes:
        width: The width of the output features.
    """

    def __init__(self, spec: BehaviorSpec, settings: NetworkSettings, extra_size: int = 0) -> None:
        super().__init__()
        self.body = Body(spec, settings, extra_size)
        self.memory = make_memory(self.body.width, settings.memory_size)
        self.width = self.memory.width

    def forward(self, inputs: Sequence[Tensor], memory: Tensor) -> tuple[Tensor, Tensor]:
        """Take one step, and return the features, [B, width], and the next memory.

        Args:
            inputs: Normalised observations, [B, *shape] for each sensor.
            memory: [B, M].
        """
        features, memory = self.memory(self.body(inputs), memory)
        return features, memory

    def unroll(self, inputs: Sequence[Tensor], memory: Tensor, sequences: Sequences) -> Tensor:
        """Compute the features of a minibatch of sequences, [B, width].

        Args:
            inputs: Normalised observations, [B, *shape] for each sensor.
            memory: [Q, M] before each sequence's first step.
        """
        return self.memory.unroll(self.body(inputs), memory, sequences)
