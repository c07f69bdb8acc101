"""A body and its memory: all that lies between the observations and the heads."""

from collections.abc import Sequence

from torch import Tensor, nn

from trainer_service.config.network import NetworkSettings
from trainer_service.core.specs import BehaviorSpec
from trainer_service.policy.body import Body
from trainer_service.policy.memory import Sequences, make_memory


class Trunk(nn.Module):
    """Its callers always pass memory along. Without `memory` in the settings, M is simply 0.

    Attributes:
        width: Of the features that it gives.
    """

    def __init__(self, spec: BehaviorSpec, settings: NetworkSettings, extra_size: int = 0) -> None:
        """Build it with fresh weights.

        Args:
            spec: Gives the sensors.
            settings: Gives the shape.
            extra_size: As for `Body`.
        """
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
        """Compute the features of a minibatch, [B, width].

        Args:
            inputs: Normalised observations, [B, *shape] for each sensor.
            memory: [Q, M] before each sequence's first step.
            sequences: Where the steps belong.
        """
        return self.memory.unroll(self.body(inputs), memory, sequences)
