"""The shape of a network. `docs/configuration.md` explains each setting."""

from typing import Annotated, Literal

from pydantic import Field

from trainer_service.config.base import Count, Positive, Settings


class MemorySettings(Settings):
    """An LSTM. Half of `memory_size` is its output, and half its cell state."""

    is_lenient = True

    sequence_length: Positive = 64
    memory_size: Annotated[Positive, Field(multiple_of=2)] = 128


class NetworkSettings(Settings):
    """A policy's network, or a reward signal's."""

    is_lenient = True

    normalize: bool = False
    hidden_units: Positive = 128
    num_layers: Count = 2
    vis_encode_type: Literal["simple", "nature_cnn", "resnet", "match3", "fully_connected"] = (
        "simple"
    )
    goal_conditioning_type: Literal["hyper", "none"] = "hyper"
    deterministic: bool = False
    memory: MemorySettings | None = None

    @property
    def memory_size(self) -> int:
        """How many floats an agent remembers."""
        return self.memory.memory_size if self.memory else 0

    @property
    def sequence_length(self) -> int:
        """How many consecutive steps are trained on together."""
        return self.memory.sequence_length if self.memory else 1
