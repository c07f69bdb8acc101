"""The shape of a network. `docs/configuration.md` explains each setting."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from trainer_service.config.base import Count, Positive, Settings
from trainer_service.core import plugins

_ENCODERS = ("simple", "nature_cnn", "resnet", "match3", "fully_connected")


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
    vis_encode_type: str = "simple"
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

    @field_validator("vis_encode_type")
    @classmethod
    def _check_that_it_exists(cls, name: str) -> str:
        if name not in _ENCODERS and name not in plugins.ENCODERS.names:
            known = ", ".join(map(repr, (*_ENCODERS, *plugins.ENCODERS.names)))
            raise ValueError(f"it should be one of {known}, not {name!r}. Is its plugin installed?")
        return name


class PolicySettings(NetworkSettings):
    """All that decides how a policy acts. No file holds it: the algorithm adds its own wish.

    Attributes:
        squashed: Whether continuous actions pass through tanh, as SAC's do.
    """

    squashed: bool = False
