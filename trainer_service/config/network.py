"""Network architecture settings. `docs/reference/configuration.md` explains each setting."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from trainer_service.config.base import AnyCase, Integer, PositiveCount, SettingError, Settings
from trainer_service.core import plugins

MIN_IMAGE_SIDES = {
    "simple": 20,
    "nature_cnn": 36,
    "resnet": 15,
    "match3": 5,
    "fully_connected": 1,
    "auto": 1,
}
"""In pixels, for each built-in `vis_encode_type`."""
MAX_WEIGHT_BYTES = 500 << 20
"""The weights reach a worker in one message of up to 512 MiB, which also has other fields."""
_MAX_UNITS = 1 << 15
_MAX_LAYERS = 256


class MemorySettings(Settings):
    """An LSTM. Half of `memory_size` is the hidden state, and half is the cell state."""

    ignores_unknown_keys = True

    sequence_length: PositiveCount = 64
    memory_size: Annotated[Integer, Field(ge=1, le=_MAX_UNITS, multiple_of=2)] = 128


class NetworkSettings(Settings):
    """The `network_settings` of a policy or a reward signal."""

    ignores_unknown_keys = True

    normalize: bool = False
    layer_norm: bool = False
    hidden_units: Annotated[Integer, Field(ge=1, le=_MAX_UNITS)] = 128
    num_layers: Annotated[Integer, Field(ge=0, le=_MAX_LAYERS)] = 2
    vis_encode_type: str = "simple"
    goal_conditioning_type: Annotated[Literal["hyper", "none"], AnyCase] = "hyper"
    deterministic: bool = False
    memory: MemorySettings | None = None

    @property
    def memory_size(self) -> int:
        """The number of floats in an agent's recurrent state, or 0 without memory."""
        return self.memory.memory_size if self.memory else 0

    @property
    def sequence_length(self) -> int:
        """The number of consecutive steps in a training sequence, or 1 without memory."""
        return self.memory.sequence_length if self.memory else 1

    @property
    def can_be_captured(self) -> bool:
        """Whether the visual encoder is built in, or is a plugin that sets `can_capture`."""
        name = self.vis_encode_type
        return name in MIN_IMAGE_SIDES or getattr(plugins.ENCODERS.load(name), "can_capture", False)

    @field_validator("vis_encode_type")
    @classmethod
    def _resolve_encoder_name(cls, name: str) -> str:
        if plugins.is_local(name):
            return name
        names = (*MIN_IMAGE_SIDES, *plugins.ENCODERS.names)
        if matches := [each for each in names if each.lower() == name.lower()]:
            return name if name in matches else matches[0]
        choices = ", ".join(map(repr, names))
        raise ValueError(f"it should be one of {choices}, not {name!r}. Is its plugin installed?")

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        """Reject an oversized network before allocation, counting sensor-independent weights."""
        units = self.hidden_units
        cells = self.memory_size // 2
        weights = max(0, self.num_layers - 1) * units**2 + 4 * cells * (units + cells)
        weight_bytes = 4 * weights
        if weight_bytes > MAX_WEIGHT_BYTES:
            raise SettingError(
                f"this network would take at least {weight_bytes >> 20:,} MiB, and the limit is "
                f"{MAX_WEIGHT_BYTES >> 20}. Lower hidden_units, num_layers or memory_size",
                "hidden_units",
            )
        return self


class PolicySettings(NetworkSettings):
    """Everything needed to build a policy: `network_settings` plus the algorithm's needs.

    Attributes:
        squashed: Whether continuous actions pass through tanh, as in SAC. It is not a YAML key.
    """

    squashed: bool = False
