"""A body and its memory: all that lies between the observations and the heads."""

from collections.abc import Sequence

from torch import Tensor, nn

from trainer_service.config.network import NetworkSettings
from trainer_service.core.specs import BehaviorSpec
from trainer_service.policy.body import Body
from trainer_service.policy.memory import Memory, Sequences


class Trunk(nn.Module):
    """Its callers always pass memory along. Without `memory` in the settings, M is simply 0.

    Attributes:
        width: Of the features that it gives.
    """

    def __init__(self, spec: BehaviorSpec, settings: NetworkSettings) -> None:
        """Build it with fresh weights.

        Args:
            spec: Gives the sensors.
            settings: Gives the shape.
        """
        super().__init__()
        self.body = Body(spec, settings)
        self.memory = Memory(self.body.width, settings.memory_size) if settings.memory else None
        self.width = (self.memory or self.body).width

    def forward(self, inputs: Sequence[Tensor], memory: Tensor) -> tuple[Tensor, Tensor]:
        """Take one step, and return the features, [B, width], and the next memory.

        Args:
            inputs: Normalised observations, [B, *shape] for each sensor.
            memory: [B, M].
        """
        features = self.body(inputs)
        return (features, memory) if self.memory is None else self.memory(features, memory)

    def unroll(self, inputs: Sequence[Tensor], memory: Tensor, sequences: Sequences) -> Tensor:
        """Compute the features of a minibatch, [B, width].

        Args:
            inputs: Normalised observations, [B, *shape] for each sensor.
            memory: [Q, M] before each sequence's first step.
            sequences: Where the steps belong.
        """
        features: Tensor = self.body(inputs)
        return features if self.memory is None else self.memory.unroll(features, memory, sequences)

    def replay(
        self, encoded: Tensor, memory: Tensor, going_on: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Return each row's features, [B, width], and the memory before it, [B, M].

        Args:
            encoded: [B, H] from `body`, ordered as for `Memory.replay`.
            memory: [timelines, M] before their first rows.
            going_on: How many timelines have a first row, a second row, and so on.
        """
        if self.memory is None:
            return encoded, encoded[:, :0]
        return self.memory.replay(encoded, memory, going_on)
