"""The settings of one behaviour. `docs/reference/configuration.md` explains each."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from trainer_service.config.algorithms import (
    HYPERPARAMETERS,
    Hyperparameters,
    SACSettings,
    hyperparameters_type,
)
from trainer_service.config.base import (
    Duration,
    Float32,
    Fraction,
    Integer,
    PositiveCount,
    SettingError,
    Settings,
)
from trainer_service.config.limits import LimitSettings, read_limits
from trainer_service.config.network import NetworkSettings, PolicySettings
from trainer_service.config.paths import InputPath, InputPaths
from trainer_service.config.rewards import (
    CloningSettings,
    RewardSignals,
    RewardSignalSettings,
    with_local_signals,
)
from trainer_service.core import plugins
from trainer_service.core.scoring.limits import Limit

SettingPath = tuple[str, ...]
"""The path of a setting within its behaviour."""

_ALL_HYPERPARAMETERS = {key for each in HYPERPARAMETERS.values() for key in each.model_fields}
GOAL_KEY = "goal_conditioning_type"
ENCODER_KEY = "vis_encode_type"
SIGNAL_AUTO_KEYS = {GOAL_KEY, ENCODER_KEY}
"""The keys that `auto` chooses in a reward signal's `network_settings`, unless they are written."""
AUTO_KEYS = {
    "": {"time_horizon"},
    "hyperparameters": _ALL_HYPERPARAMETERS - {"save_replay_buffer"},
    "network_settings": {
        "normalize",
        "layer_norm",
        "hidden_units",
        "num_layers",
        *SIGNAL_AUTO_KEYS,
    },
    "behavioral_cloning": {
        "samples_per_update",
        "strength",
        "steps",
        "pretraining_batches",
        "num_epoch",
        "batch_size",
    },
    "self_play": {
        "save_steps",
        "team_change",
        "swap_steps",
        "window",
        "play_against_latest_model_ratio",
        "all_teams_learn",
        "prioritized",
        "erratic_ratio",
    },
}
"""The keys that `auto` chooses unless they are written, by section of a behaviour.

The section "" is the behaviour itself.
"""


class SelfPlaySettings(Settings):
    """Training against snapshots of the policy."""

    ignores_unknown_keys = True

    save_steps: PositiveCount = 20_000
    team_change: PositiveCount | None = None
    swap_steps: PositiveCount = 2000
    window: PositiveCount = 10
    play_against_latest_model_ratio: Fraction = 0.5
    initial_elo: Float32 = 1200.0
    all_teams_learn: bool = False
    prioritized: bool = False
    erratic_ratio: Fraction = 0.0
    opponents: InputPaths = ()

    @property
    def team_change_steps(self) -> int:
        """`team_change`, with its default filled in."""
        return self.team_change or 5 * self.save_steps


def policy_settings(trainer_type: str, network_settings: Mapping[str, Any]) -> PolicySettings:
    """Combine a behaviour's trainer type and `network_settings` into its policy's settings."""
    return PolicySettings(**network_settings, squashed=trainer_type == "sac")


class BehaviorSettings(Settings):
    """How one behaviour is trained."""

    trainer_type: str = "ppo"
    auto: bool = False
    hyperparameters: SerializeAsAny[Hyperparameters] = Field(
        default_factory=Hyperparameters, validate_default=True
    )
    network_settings: NetworkSettings = NetworkSettings()
    reward_signals: SerializeAsAny[RewardSignals] = RewardSignals(extrinsic=RewardSignalSettings())
    behavioral_cloning: CloningSettings | None = None
    versus: InputPaths = ()
    frozen_model: InputPath | None = None
    self_play: SelfPlaySettings | None = None
    max_steps: Annotated[Integer, Field(ge=0)] = 500_000
    max_time: Duration | None = None
    target_reward: float | None = None
    limits: dict[str, LimitSettings] = Field(default_factory=dict, max_length=32)
    smoothness: Annotated[float, Field(ge=0, le=100)] = 0.0
    mean_actions: bool | None = None
    time_horizon: PositiveCount = 64
    summary_freq: PositiveCount = 50_000
    checkpoint_interval: PositiveCount = 500_000
    keep_checkpoints: Integer = 5
    even_checkpoints: bool = False
    init_path: InputPath | None = None
    threaded: bool = False

    @property
    def has_max_steps(self) -> bool:
        """Whether `max_steps` holds. Its default yields to `max_time`, and to `auto`."""
        return "max_steps" in self.model_fields_set or not (self.auto or self.max_time)

    @property
    def stat_limits(self) -> list[Limit]:
        return read_limits(self.limits)

    @property
    def steps_between_checkpoints(self) -> int:
        """The effective checkpoint interval, which `even_checkpoints` overrides."""
        if self.even_checkpoints and self.keep_checkpoints > 0:
            return max(1, self.max_steps // self.keep_checkpoints)
        return self.checkpoint_interval

    @property
    def demo_paths(self) -> dict[SettingPath, Path]:
        """The demonstration paths of GAIL and behavioural cloning, keyed by setting path."""
        sections = {
            ("reward_signals", "gail"): self.reward_signals.gail,
            ("behavioral_cloning",): self.behavioral_cloning,
        }
        return {
            (*keys, "demo_path"): section.demo_path
            for keys, section in sections.items()
            if section and section.demo_path
        }

    @property
    def has_opponents(self) -> bool:
        """Whether other policies play the behaviour's other teams as it trains."""
        return bool(self.self_play or self.versus)

    @property
    def opponent_paths(self) -> dict[SettingPath, tuple[Path, ...]]:
        """The outside models that play this behaviour, under the one setting that applies."""
        if self.frozen_model:
            return {("frozen_model",): (self.frozen_model,)}
        if self.versus:
            return {("versus",): self.versus}
        return {("self_play", "opponents"): self.self_play.opponents} if self.self_play else {}

    @property
    def policy(self) -> PolicySettings:
        return policy_settings(self.trainer_type, dict(self.network_settings))

    @property
    def has_shared_critic(self) -> bool:
        return getattr(self.hyperparameters, "shared_critic", False)

    @property
    def has_plugin_algorithm(self) -> bool:
        return self.trainer_type not in HYPERPARAMETERS

    @field_validator("trainer_type")
    @classmethod
    def _resolve_trainer_type(cls, name: str) -> str:
        name = name.lower() if name.lower() in HYPERPARAMETERS else name
        hyperparameters_type(name)
        return name

    @field_validator("self_play")
    @classmethod
    def _yield_to_fixed_opponents(
        cls, self_play: SelfPlaySettings | None, info: ValidationInfo
    ) -> SelfPlaySettings | None:
        """Against opponents that never change, returns show progress as in any other run."""
        return None if info.data.get("versus") or info.data.get("frozen_model") else self_play

    @field_validator("reward_signals", mode="before")
    @classmethod
    def _validate_with_local_signals(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        local_keys = tuple(key for key in data if plugins.is_local(key))
        return with_local_signals(local_keys).model_validate(data)

    @field_validator("hyperparameters", mode="before")
    @classmethod
    def _validate_for_trainer_type(cls, data: Any, info: ValidationInfo) -> Hyperparameters:
        if "trainer_type" not in info.data:
            return Hyperparameters()  # Report only the invalid trainer_type, not follow-on errors.
        if isinstance(data, Hyperparameters):
            data = data.model_dump(exclude_unset=True)
        return hyperparameters_type(info.data["trainer_type"]).model_validate(data)

    @model_validator(mode="after")
    def _check_sequence_length(self) -> Self:
        length = self.network_settings.sequence_length
        batch_size = self.hyperparameters.batch_size
        is_chosen = self.auto and "batch_size" not in self.hyperparameters.model_fields_set
        if length > batch_size and not is_chosen:
            raise SettingError(
                f"memory's sequence_length, {length}, must not exceed batch_size, {batch_size}",
                "network_settings",
                "memory",
                "sequence_length",
            )
        return self

    @model_validator(mode="after")
    def _check_n_step(self) -> Self:
        hyperparameters = self.hyperparameters
        has_n_step = isinstance(hyperparameters, SACSettings) and hyperparameters.n_step > 1
        if has_n_step and self.network_settings.memory:
            raise SettingError("with memory, n_step must be 1", "hyperparameters", "n_step")
        return self

    @model_validator(mode="after")
    def _check_smoothness(self) -> Self:
        if self.smoothness and self.has_plugin_algorithm:
            raise SettingError("only ppo, poca and sac have this setting", "smoothness")
        return self

    @model_serializer(mode="wrap")
    def _omit_unchosen(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave out the keys that `auto` is to choose, since a written key would be respected."""
        data: dict[str, Any] = serialize(self)
        if not self.has_max_steps:
            data.pop("max_steps", None)
        if not self.auto:
            return data
        for name, keys in AUTO_KEYS.items():
            section = getattr(self, name) if name else self
            if section is None or getattr(section, "teacher", None):
                continue
            dumped = data[name] if name else data
            for key in keys - section.model_fields_set:
                dumped.pop(key, None)
        for name, signal in self.reward_signals.by_key.items():
            if name == "extrinsic":
                if "gamma" not in signal.model_fields_set:
                    data["reward_signals"][name].pop("gamma", None)
                continue
            for key in SIGNAL_AUTO_KEYS - signal.network_settings.model_fields_set:
                data["reward_signals"][name]["network_settings"].pop(key, None)
        return data
