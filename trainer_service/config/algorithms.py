"""The `hyperparameters` of each `trainer_type`. `docs/configuration.md` explains each setting."""

from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from trainer_service.config.base import Count, Fraction, Positive, Settings

Schedule = Literal["linear", "constant"]


class Hyperparameters(Settings):
    """What every algorithm has."""

    batch_size: Positive = 1024
    buffer_size: Positive = 10240
    learning_rate: NonNegativeFloat = 3e-4
    learning_rate_schedule: Schedule = "linear"


class OnPolicySettings(Hyperparameters):
    """All of POCA's, and all but one of PPO's."""

    num_epoch: Positive = 3
    beta: NonNegativeFloat = 0.005
    epsilon: PositiveFloat = 0.2
    lambd: Fraction = 0.95
    beta_schedule: Schedule = "linear"
    epsilon_schedule: Schedule = "linear"

    @model_validator(mode="before")
    @classmethod
    def _follow_the_learning_rate_schedule(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("learning_rate_schedule") == "constant":
            unset = [key for key in ("beta_schedule", "epsilon_schedule") if data.get(key) is None]
            return data | dict.fromkeys(unset, "constant")
        return data


class PPOSettings(OnPolicySettings):
    """PPO's."""

    shared_critic: bool = False


class SACSettings(Hyperparameters):
    """SAC's."""

    batch_size: Positive = 128
    buffer_size: Positive = 50_000
    learning_rate_schedule: Schedule = "constant"
    buffer_init_steps: Count = 0
    tau: Fraction = 0.005
    steps_per_update: PositiveFloat = 1.0
    reward_signal_steps_per_update: PositiveFloat | None = None
    init_entcoef: PositiveFloat = 1.0
    save_replay_buffer: bool = False


HYPERPARAMETERS: dict[str, type[Hyperparameters]] = {
    "ppo": PPOSettings,
    "poca": OnPolicySettings,
    "sac": SACSettings,
}
