"""The settings of reward signals and cloning. `docs/reference/rewards.md` explains each."""

from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeVar

from pydantic import (
    BeforeValidator,
    NonNegativeFloat,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    create_model,
    field_validator,
    model_serializer,
    model_validator,
)

from trainer_service.config.base import Count, Float32, Fraction, SettingError, Settings
from trainer_service.config.network import NetworkSettings
from trainer_service.config.paths import InputPath
from trainer_service.core import plugins


class RewardSignalSettings(Settings):
    """The settings that all reward signals share."""

    gamma: Fraction = 0.99
    strength: Float32 = 1.0
    network_settings: NetworkSettings = NetworkSettings()


class LearnedSignalSettings(RewardSignalSettings):
    """A reward signal that trains a model."""

    learning_rate: NonNegativeFloat = 3e-4


class RNDSettings(LearnedSignalSettings):
    """Random network distillation."""

    learning_rate: NonNegativeFloat = 1e-4


class GAILSettings(LearnedSignalSettings):
    """Generative adversarial imitation."""

    demo_path: InputPath
    use_actions: bool = False
    use_vail: bool = False


class _UnreadSignalSettings(RewardSignalSettings, extra="allow"):
    """The settings of a plugin's signal, kept unchecked since the plugin may not be imported."""


def signal_name(key: str) -> str:
    """Name a signal's value head and statistics. `module:Class` is named after the class."""
    return key.partition(":")[2].lower() if plugins.is_local(key) else key


class _BuiltinSignals(Settings):
    """The `reward_signals` section. A bare name gets defaults, and `false` disables a signal."""

    extrinsic: RewardSignalSettings | None = None
    curiosity: LearnedSignalSettings | None = None
    gail: GAILSettings | None = None
    rnd: RNDSettings | None = None

    @property
    def enabled(self) -> dict[str, RewardSignalSettings]:
        """The signals by `signal_name`."""
        return {signal_name(key): signal for key, signal in self.by_key.items()}

    @property
    def by_key(self) -> dict[str, RewardSignalSettings]:
        return {key: signal for key, signal in self if signal is not None}

    @model_validator(mode="before")
    @classmethod
    def _read_bare_names(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        off = {name for name in cls.model_fields if data.get(name) is False}
        enabled = {name: signal for name, signal in data.items() if name not in off}
        return {name: {} if signal is None else signal for name, signal in enabled.items()}

    @model_validator(mode="after")
    def _check_any_enabled(self) -> Self:
        if not self.enabled:
            raise ValueError("there must be at least one reward signal")
        has_repeated_name = len(self.enabled) < len(self.by_key)
        for key in filter(plugins.is_local, self.by_key):
            if has_repeated_name or signal_name(key) in _BuiltinSignals.model_fields:
                raise SettingError("another signal has this name. Rename its class", key)
        return self

    @model_serializer(mode="wrap")
    def _omit_disabled(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: signal for name, signal in serialize(self).items() if signal is not None}


_Signals = TypeVar("_Signals", bound=_BuiltinSignals)


def _validate_plugin_settings(data: Any, info: ValidationInfo) -> Any:
    settings_type = plugins.REWARD_SIGNALS.settings_type(str(info.field_name))
    return (settings_type or _UnreadSignalSettings).model_validate(data)


def _with_plugins(base: type[_Signals], keys: Iterable[str]) -> type[_Signals]:
    """Add a field for each plugin, which is imported only if a file uses its key."""
    signal: Any = Annotated[
        SerializeAsAny[RewardSignalSettings] | None, BeforeValidator(_validate_plugin_settings)
    ]
    fields: dict[str, Any] = {key: (signal, None) for key in keys if key not in base.model_fields}
    return create_model("RewardSignals", __base__=base, **fields)


if TYPE_CHECKING:
    RewardSignals = _BuiltinSignals
else:
    RewardSignals = _with_plugins(_BuiltinSignals, plugins.REWARD_SIGNALS.names)


@cache
def with_local_signals(keys: tuple[str, ...]) -> type[RewardSignals]:
    """Return the section that also has some keys of the form `module:Class`."""
    if private := [key for key in keys if key.startswith("_")]:
        raise SettingError("a signal's module cannot begin with `_`", private[0])
    return _with_plugins(RewardSignals, map(str, keys)) if keys else RewardSignals


class CloningSettings(Settings):
    """Behavioural cloning, of recordings or of a teacher's checkpoint."""

    ignores_unknown_keys = True

    demo_path: InputPath | None = None
    teacher: InputPath | None = None
    strength: NonNegativeFloat = 1.0
    style: Fraction = 0.0
    steps: Count = 0
    pretraining_batches: Count = 0
    samples_per_update: Count = 0
    num_epoch: Count = 3
    batch_size: Count | None = None

    @field_validator("num_epoch", "batch_size")
    @classmethod
    def _read_zero_as_the_default(cls, number: int, info: ValidationInfo) -> Any:
        return number or cls.model_fields[str(info.field_name)].default

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.teacher and self.demo_path:
            raise SettingError("it cannot go with demo_path. Give only one", "teacher")
        if not (self.teacher or self.demo_path):
            raise ValueError("it needs `demo_path`")
        return self

    @model_serializer(mode="wrap")
    def _omit_unused_source(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        unused = "demo_path" if self.teacher else "teacher"
        return {key: value for key, value in serialize(self).items() if key != unused}
