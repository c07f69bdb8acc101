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

from trainer_service.config.base import Count, Float32, Fraction, Settings
from trainer_service.config.network import NetworkSettings
from trainer_service.config.paths import InputPath
from trainer_service.core import plugins


class RewardSignalSettings(Settings):
    """How one reward signal counts."""

    gamma: Fraction = 0.99
    strength: Float32 = 1.0
    network_settings: NetworkSettings = NetworkSettings()


class LearnedSignalSettings(RewardSignalSettings):
    """A signal with a model of its own."""

    learning_rate: NonNegativeFloat = 3e-4


class RNDSettings(LearnedSignalSettings):
    """Random network distillation."""

    learning_rate: NonNegativeFloat = 1e-4


class GAILSettings(LearnedSignalSettings):
    """Generative adversarial imitation."""

    demo_path: InputPath
    use_actions: bool = False
    use_vail: bool = False


class _OwnSignals(Settings):
    """The signals in use. A bare name has its defaults, and `false` switches a signal off."""

    extrinsic: RewardSignalSettings | None = None
    curiosity: LearnedSignalSettings | None = None
    gail: GAILSettings | None = None
    rnd: RNDSettings | None = None

    @property
    def enabled(self) -> dict[str, RewardSignalSettings]:
        """Those that are on, by name."""
        return {name: signal for name, signal in self if signal is not None}

    @model_validator(mode="before")
    @classmethod
    def _read_bare_names(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        off = {name for name in cls.model_fields if data.get(name) is False}
        return {name: {} if own is None else own for name, own in data.items() if name not in off}

    @model_validator(mode="after")
    def _check_that_one_is_on(self) -> Self:
        if not self.enabled:
            raise ValueError("there must be at least one reward signal")
        return self

    @model_serializer(mode="wrap")
    def _leave_out_the_others(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: signal for name, signal in serialize(self).items() if signal is not None}


def _read_as_the_plugins_own(data: Any, info: ValidationInfo) -> Any:
    kind = plugins.REWARD_SIGNALS.load(str(info.field_name)).settings_type
    return kind.model_validate(data)


if TYPE_CHECKING:
    RewardSignals = _OwnSignals
else:
    # A key for each plugin, which is imported only if a file uses that key.
    _Plugin = Annotated[
        SerializeAsAny[RewardSignalSettings] | None, BeforeValidator(_read_as_the_plugins_own)
    ]
    _names = [name for name in plugins.REWARD_SIGNALS.names if name not in _OwnSignals.model_fields]
    RewardSignals = create_model(
        "RewardSignals", __base__=_OwnSignals, **dict.fromkeys(_names, (_Plugin, None))
    )


class CloningSettings(Settings):
    """Behavioural cloning."""

    is_lenient = True

    demo_path: InputPath
    strength: NonNegativeFloat = 1.0
    steps: Count = 0
    samples_per_update: Count = 0
    num_epoch: Count = 3
    batch_size: Count | None = None

    @field_validator("num_epoch", "batch_size")
    @classmethod
    def _read_zero_as_the_default(cls, number: int, info: ValidationInfo) -> Any:
        return number or cls.model_fields[str(info.field_name)].default
