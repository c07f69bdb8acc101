"""The settings of reward signals and cloning. `docs/reward-signals.md` explains each."""

from typing import Any, Self

from pydantic import (
    NonNegativeFloat,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from trainer_service.config.base import Count, Float32, Fraction, Settings, UserPath
from trainer_service.config.network import NetworkSettings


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

    demo_path: UserPath
    use_actions: bool = False
    use_vail: bool = False


class RewardSignals(Settings):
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


class CloningSettings(Settings):
    """Behavioural cloning."""

    is_lenient = True

    demo_path: UserPath
    strength: NonNegativeFloat = 1.0
    steps: Count = 0
    samples_per_update: Count = 0
    num_epoch: Count = 3
    batch_size: Count | None = None

    @field_validator("num_epoch", "batch_size")
    @classmethod
    def _read_zero_as_the_default(cls, number: int, info: ValidationInfo) -> Any:
        return number or cls.model_fields[str(info.field_name)].default
