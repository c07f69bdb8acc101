"""The settings of reward signals and cloning. `docs/reward-signals.md` explains each."""

from typing import TYPE_CHECKING, Annotated, Any, Self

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


class _BuiltinSignals(Settings):
    """The `reward_signals` section. A bare name gets defaults, and `false` disables a signal."""

    extrinsic: RewardSignalSettings | None = None
    curiosity: LearnedSignalSettings | None = None
    gail: GAILSettings | None = None
    rnd: RNDSettings | None = None

    @property
    def enabled(self) -> dict[str, RewardSignalSettings]:
        return {name: signal for name, signal in self if signal is not None}

    @model_validator(mode="before")
    @classmethod
    def _read_bare_names(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        off = {name for name in cls.model_fields if data.get(name) is False}
        return {name: {} if s is None else s for name, s in data.items() if name not in off}

    @model_validator(mode="after")
    def _check_any_enabled(self) -> Self:
        if not self.enabled:
            raise ValueError("there must be at least one reward signal")
        return self

    @model_serializer(mode="wrap")
    def _omit_disabled(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: signal for name, signal in serialize(self).items() if signal is not None}


def _validate_plugin_settings(data: Any, info: ValidationInfo) -> Any:
    settings_type = plugins.REWARD_SIGNALS.load(str(info.field_name)).settings_type
    return settings_type.model_validate(data)


if TYPE_CHECKING:
    RewardSignals = _BuiltinSignals
else:
    # Add a field for each installed plugin. A plugin is imported only if a file uses its key.
    _PluginSignal = Annotated[
        SerializeAsAny[RewardSignalSettings] | None, BeforeValidator(_validate_plugin_settings)
    ]
    _plugin_fields = {
        name: (_PluginSignal, None)
        for name in plugins.REWARD_SIGNALS.names
        if name not in _BuiltinSignals.model_fields
    }
    RewardSignals = create_model("RewardSignals", __base__=_BuiltinSignals, **_plugin_fields)


class CloningSettings(Settings):
    """Behavioural cloning, of recordings or of a teacher's checkpoint."""

    ignores_unknown_keys = True

    demo_path: InputPath | None = None
    teacher: InputPath | None = None
    strength: NonNegativeFloat = 1.0
    steps: Count = 0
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
