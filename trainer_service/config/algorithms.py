"""The `hyperparameters` of each `trainer_type`.

`docs/reference/configuration.md` explains those of PPO, and `docs/reference/algorithms.md` SAC's.
"""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from trainer_service.config.base import (
    AnyCase,
    Count,
    Fraction,
    Integer,
    PositiveCount,
    Settings,
    fold_case,
)
from trainer_service.core import plugins

Schedule = Annotated[Literal["linear", "constant", "inverse_sqrt"], AnyCase]
_StepsPerUpdate = Annotated[float, Field(ge=1e-3, le=1e6)]


class Hyperparameters(Settings):
    """The hyperparameters that all algorithms share."""

    batch_size: PositiveCount = 1024
    buffer_size: PositiveCount = 10240
    learning_rate: NonNegativeFloat = 3e-4
    learning_rate_schedule: Schedule = "linear"
    normalize_returns: bool = False

    is_on_policy: ClassVar[bool] = True


class OnPolicySettings(Hyperparameters):
    """POCA's hyperparameters, which PPO extends."""

    num_epoch: PositiveCount = 3
    beta: NonNegativeFloat = 0.005
    epsilon: NonNegativeFloat = 0.2
    lambd: Fraction = 0.95
    beta_schedule: Schedule = "linear"
    epsilon_schedule: Schedule = "linear"
    noise_floor: Fraction = 0.0
    magnet: Annotated[float, Field(ge=0, le=100)] = 0.0
    magnet_steps: PositiveCount = 20_000
    optimizer: Annotated[Literal["adam", "soap"], AnyCase] = "adam"

    @model_validator(mode="before")
    @classmethod
    def _default_to_learning_rate_schedule(cls, data: Any) -> Any:
        if isinstance(data, dict) and fold_case(data.get("learning_rate_schedule")) == "constant":
            unset = [key for key in ("beta_schedule", "epsilon_schedule") if data.get(key) is None]
            return data | dict.fromkeys(unset, "constant")
        return data


class PPOSettings(OnPolicySettings):
    """PPO's hyperparameters."""

    shared_critic: bool = False


class SACSettings(Hyperparameters):
    """SAC's hyperparameters."""

    is_on_policy = False

    batch_size: Annotated[Integer, Field(ge=1, le=1 << 20)] = 128
    buffer_size: PositiveCount = 50_000
    learning_rate_schedule: Schedule = "constant"
    buffer_init_steps: Count = 0
    tau: Fraction = 0.005
    steps_per_update: _StepsPerUpdate = 1.0
    reward_signal_steps_per_update: _StepsPerUpdate | None = None
    n_step: Annotated[Integer, Field(ge=1, le=100)] = 1
    init_entcoef: PositiveFloat = 1.0
    save_replay_buffer: bool = False

    def sequences_per_minibatch(self, length: int) -> int:
        """Return the number of sequences in a minibatch. `length` is 1 without memory."""
        return self.batch_size // length


HYPERPARAMETERS: dict[str, type[Hyperparameters]] = {
    "ppo": PPOSettings,
    "poca": OnPolicySettings,
    "sac": SACSettings,
}


class _UnreadHyperparameters(Hyperparameters, extra="allow"):
    """A plugin's hyperparameters, kept unchecked since the plugin may not be imported."""


def hyperparameters_type(trainer_type: str) -> type[Hyperparameters]:
    """Return a built-in or plugin algorithm's section, or raise `ValueError` if there is none."""
    if trainer_type in HYPERPARAMETERS:
        return HYPERPARAMETERS[trainer_type]
    if not (plugins.is_local(trainer_type) or trainer_type in plugins.ALGORITHMS.names):
        choices = ", ".join(map(repr, (*HYPERPARAMETERS, *plugins.ALGORITHMS.names)))
        raise ValueError(f"it should be {choices} or a plugin's module:Class, not {trainer_type!r}")
    return plugins.ALGORITHMS.settings_type(trainer_type) or _UnreadHyperparameters
