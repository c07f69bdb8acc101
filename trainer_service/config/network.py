"""The shape of a network. `docs/configuration.md` explains each setting."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from trainer_service.config.base import AnyCase, Positive, SettingError, Settings, Whole
from trainer_service.core import plugins

_ENCODERS = ("simple", "nature_cnn", "resnet", "match3", "fully_connected")
MAX_WEIGHT_BYTES = 500 << 20
"""The weights reach a worker in one message of up to 512 MiB, which holds a little besides."""
_MAX_UNITS, _MAX_LAYERS = 1 << 15, 256


class MemorySettings(Settings):
    """An LSTM. Half of `memory_size` is its output, and half its cell state."""

    is_lenient = True

    sequence_length: Positive = 64
    memory_size: Annotated[Whole, Field(ge=1, le=_MAX_UNITS, multiple_of=2)] = 128


class NetworkSettings(Settings):
    """A policy's network, or a reward signal's."""

    is_lenient = True

    normalize: bool = False
    hidden_units: Annotated[Whole, Field(ge=1, le=_MAX_UNITS)] = 128
    num_layers: Annotated[Whole, Field(ge=0, le=_MAX_LAYERS)] = 2
    vis_encode_type: str = "simple"
    goal_conditioning_type: Annotated[Literal["hyper", "none"], AnyCase] = "hyper"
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

    @property
    def can_be_captured(self) -> bool:
        """Whether its encoder is corral's own, or a plugin's that has opted in."""
        name = self.vis_encode_type
        return name in _ENCODERS or getattr(plugins.ENCODERS.load(name), "can_capture", False)

    @field_validator("vis_encode_type")
    @classmethod
    def _check_that_it_exists(cls, name: str) -> str:
        names = (*_ENCODERS, *plugins.ENCODERS.names)
        if found := [n for n in names if n == name] or [
            n for n in names if n.lower() == name.lower()
        ]:
            return found[0]
        listed = ", ".join(map(repr, names))
        raise ValueError(f"it should be one of {listed}, not {name!r}. Is its plugin installed?")

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        """Count the weights that do not depend on the sensors, before any is allocated."""
        units, cells = self.hidden_units, self.memory_size // 2
        weights = max(0, self.num_layers - 1) * units**2 + 4 * cells * (units + cells)
        if 4 * weights > MAX_WEIGHT_BYTES:
            raise SettingError(
                f"this network would take at least {4 * weights >> 20:,} MiB, and the limit is "
                f"{MAX_WEIGHT_BYTES >> 20}. Lower hidden_units, num_layers or memory_size",
                "hidden_units",
            )
        return self


class PolicySettings(NetworkSettings):
    """All that decides how a policy acts. No file holds it: the algorithm adds its own wish.

    Attributes:
        squashed: Whether continuous actions pass through tanh, as SAC's do.
    """

    squashed: bool = False
