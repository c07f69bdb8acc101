"""The settings of one behaviour. `docs/configuration.md` explains each."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator, model_validator

from trainer_service.config.base import (
    Count,
    Fraction,
    Positive,
    Settings,
    Unsupported,
    Whole,
)

Schedule = Literal["linear", "constant"]
_UNSUPPORTED_TRAINERS = ("sac", "poca")
_UNSUPPORTED_SIGNALS = ("curiosity", "gail", "rnd")


class NetworkSettings(Settings):
    """The shape of a network."""

    normalize: bool = False
    hidden_units: Positive = 128
    num_layers: Count = 2
    vis_encode_type: Literal["simple", "nature_cnn", "resnet", "match3", "fully_connected"] = (
        "simple"
    )
    goal_conditioning_type: Literal["hyper", "none"] = "hyper"
    deterministic: bool = False
    memory: Unsupported = None


class PPOSettings(Settings):
    """The `hyperparameters` of PPO."""

    batch_size: Positive = 1024
    buffer_size: Positive = 10240
    num_epoch: Positive = 3
    learning_rate: NonNegativeFloat = 3e-4
    beta: NonNegativeFloat = 0.005
    epsilon: PositiveFloat = 0.2
    lambd: Fraction = 0.95
    learning_rate_schedule: Schedule = "linear"
    beta_schedule: Schedule = "linear"
    epsilon_schedule: Schedule = "linear"
    shared_critic: bool = False

    @model_validator(mode="before")
    @classmethod
    def _follow_the_learning_rate_schedule(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("learning_rate_schedule") == "constant":
            unset = [key for key in ("beta_schedule", "epsilon_schedule") if data.get(key) is None]
            return data | dict.fromkeys(unset, "constant")
        return data


class RewardSignalSettings(Settings):
    """How one reward signal counts."""

    gamma: Fraction = 0.99
    strength: float = 1.0
    network_settings: NetworkSettings = NetworkSettings()


class BehaviorSettings(Settings):
    """How one behaviour is trained."""

    trainer_type: Literal["ppo"] = "ppo"
    hyperparameters: PPOSettings = PPOSettings()
    network_settings: NetworkSettings = NetworkSettings()
    reward_signals: dict[Literal["extrinsic"], RewardSignalSettings] = Field(
        default={"extrinsic": RewardSignalSettings()}, min_length=1
    )
    max_steps: Count = 500_000
    time_horizon: Positive = 64
    summary_freq: Positive = 50_000
    checkpoint_interval: Positive = 500_000
    keep_checkpoints: Whole = 5
    even_checkpoints: bool = False
    init_path: Path | None = None
    threaded: bool = False
    self_play: Unsupported = None
    behavioral_cloning: Unsupported = None

    @property
    def steps_between_checkpoints(self) -> int:
        """The checkpoint interval once `even_checkpoints` has had its say."""
        if self.even_checkpoints and self.keep_checkpoints > 0:
            return max(1, self.max_steps // self.keep_checkpoints)
        return self.checkpoint_interval

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_trainers(cls, data: Any) -> Any:
        """Speak first, since another trainer's hyperparameters would all be unknown keys."""
        if isinstance(data, dict) and data.get("trainer_type") in _UNSUPPORTED_TRAINERS:
            raise ValueError(f"trainer_type {data['trainer_type']} is not supported yet")
        return data

    @field_validator("reward_signals", mode="before")
    @classmethod
    def _refuse_other_signals(cls, signals: Any) -> Any:
        for name in _UNSUPPORTED_SIGNALS:
            if isinstance(signals, dict) and name in signals:
                raise ValueError(f"{name} is not supported yet")
        return signals
