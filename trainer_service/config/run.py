"""The settings of a whole run. `docs/reference/configuration.md` explains each."""

import os
import re
import secrets
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    JsonValue,
    PlainValidator,
    PositiveFloat,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from trainer_service.config.base import (
    AnyCase,
    Float32,
    Int32,
    Integer,
    SettingError,
    Settings,
    fold_case,
    nearest_name,
)
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.config.parameters import ParameterSettings
from trainer_service.config.parsing.document import write_document
from trainer_service.config.paths import PathText, UserPath, with_native_separators
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import Engine
from trainer_service.core.scoring.limits import Limit
from trainer_service.core.unity_package import ImageOrder

FORMAT_VERSION = 3
"""The `format_version` of a stored `configuration.yaml`. Format 1 did not state it."""

_NullAsEmpty = BeforeValidator(lambda value: {} if value is None else value)
_Options = Annotated[dict[str, JsonValue], _NullAsEmpty]
_PluginOptions = dict[str, _Options]
"""Options by plugin name. A bare name has no options."""
_POSITIONS = re.compile(r"(?:(?P<sensor>.+):)?(?P<first>\d{1,5})(?:-(?P<last>\d{1,5}))?")
_PLAYER_COUNT = TypeAdapter[int](Annotated[Integer, Field(ge=1, le=65535)])


def _read_num_envs(value: Any) -> int | str:
    """A plain union would report a mistake once for each of its members."""
    return "auto" if fold_case(value) == "auto" else _PLAYER_COUNT.validate_python(value)


def _read_positions(text: str) -> dict[str, set[int]]:
    positions: dict[str, set[int]] = {}
    sensor = None
    for item in filter(None, map(str.strip, text.split(","))):
        span = range(0)
        if match := _POSITIONS.fullmatch(item):
            sensor = match["sensor"] or sensor  # An item without a name is of the sensor before.
            span = range(int(match["first"]), int(match["last"] or match["first"]) + 1)
        if not (sensor and span):
            raise ValueError(f"{item!r} should be like VectorSensor:2 or VectorSensor:2-4,7")
        positions.setdefault(sensor, set()).update(span)
    return positions


class EnvSettings(Settings):
    """Which players to launch, and their timeouts and restart limits."""

    env_path: PathText | None = None
    env_args: tuple[str, ...] = ()
    base_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    num_envs: Annotated[int | Literal["auto"], PlainValidator(_read_num_envs)] = 1
    num_areas: Annotated[Int32, Field(ge=1)] = 1
    seed: Int32 = -1
    timeout_wait: PositiveFloat = 60
    max_lifetime_restarts: Annotated[Integer, Field(ge=-1)] | None = None
    restarts_rate_limit_n: Annotated[Integer, Field(ge=-1)] | None = None
    restarts_rate_limit_period_s: PositiveFloat | None = None
    max_player_memory: ByteSize | None = None
    uncompressed_image_order: Annotated[ImageOrder, AnyCase] | None = None
    side_channels: _PluginOptions = Field(default_factory=dict)

    @property
    def player_numbers(self) -> tuple[int, ...]:
        """The players to start with. Under `auto`, a training run adds more."""
        return tuple(range(1 if self.num_envs == "auto" else self.num_envs))

    @field_validator("env_path")
    @classmethod
    def _read_backslashes(cls, path: str | None) -> str | None:
        return with_native_separators(path) if path else path

    @field_validator("max_player_memory")
    @classmethod
    def _check_memory_unit(cls, size: int | None) -> int | None:
        if size is not None and size < 1_000_000:
            raise ValueError(f"{size} bytes is too little. Give a unit, as in 4GB")
        return size

    @model_validator(mode="after")
    def _check_port_range(self) -> Self:
        if self.base_port is not None and self.base_port + len(self.player_numbers) > 65536:
            raise ValueError("base_port leaves too few ports for num_envs")
        return self


class EngineSettings(Settings):
    """Unity's simulation and rendering settings."""

    width: Int32 = 84
    height: Int32 = 84
    quality_level: Int32 = 5
    time_scale: Annotated[Float32, Field(gt=0)] = 20.0
    target_frame_rate: Int32 = -1
    capture_frame_rate: Int32 = 60
    no_graphics: bool = False
    no_graphics_monitor: bool = False


SIMULATION_KEYS: dict[str, Any] = {
    "env_settings": {"uncompressed_image_order"},
    "engine_settings": set(EngineSettings.model_fields) - {"no_graphics", "no_graphics_monitor"},
}


class CheckpointSettings(Settings):
    """Where results are written, and which run to resume or initialise from."""

    results_dir: UserPath = Path("results")
    run_id: PathText = "ppo"
    resume: bool = False
    force: bool = False
    initialize_from: PathText | None = None
    keep_lesson: bool = False
    changed_at: str | None = None
    inference: bool = False
    checkpoint_seconds: PositiveFloat = 300
    auto_flag: bool | None = None  # A stored run's record of whether `auto` came from `--auto`.

    @property
    def initial_run(self) -> Path | None:
        """The run's folder or the checkpoint that `initialize_from` names, by run id or path."""
        if self.initialize_from is None:
            return None
        by_id = self.results_dir / self.initialize_from
        by_path = Path(os.path.expanduser(with_native_separators(self.initialize_from)))  # noqa: PTH111
        if os.path.exists(by_path) and not os.path.exists(by_id):  # noqa: PTH110
            return by_path
        return by_id

    @property
    def changed_entries(self) -> dict[str, set[int]]:
        """`changed_at` as positions by sensor name."""
        return _read_positions(self.changed_at or "")

    @field_validator("changed_at")
    @classmethod
    def _check_positions(cls, text: str | None) -> str | None:
        _read_positions(text or "")
        return text

    @field_validator("run_id", "initialize_from")
    @classmethod
    def _read_backslashes(cls, run: str | None, info: ValidationInfo) -> str | None:
        results_dir = info.data.get("results_dir", Path())
        return with_native_separators(run, results_dir) if run else run


class TorchSettings(Settings):
    """The learner's device and PyTorch options."""

    ignores_unknown_keys = True

    device: Annotated[str, AnyCase] | None = None
    cuda_graphs: bool = False
    tf32: bool = False
    bf16: bool | None = None
    eager: bool = False


class RunSettings(Settings):
    """All settings of a run: the configuration file, overridden by the command line."""

    default_settings: BehaviorSettings | None = None
    behaviors: dict[str, BehaviorSettings] = Field(default_factory=dict)
    environment_parameters: dict[str, ParameterSettings] = Field(default_factory=dict)
    env_settings: EnvSettings = EnvSettings()
    engine_settings: EngineSettings = EngineSettings()
    checkpoint_settings: CheckpointSettings = CheckpointSettings()
    torch_settings: TorchSettings = TorchSettings()
    stats_writers: _PluginOptions = Field(default_factory=dict)
    debug: bool = False

    @property
    def engine(self) -> Engine:
        """The engine settings that each player receives when it connects."""
        rendering = self.engine_settings.model_dump(exclude={"no_graphics", "no_graphics_monitor"})
        shared = self.env_settings.model_dump(include={"num_areas", "uncompressed_image_order"})
        return Engine(**rendering, **shared)

    @property
    def simulation(self) -> dict[str, Any]:
        """The settings, by section and key, that decide how a scene behaves wherever it runs."""
        return self.model_dump(mode="json", include=SIMULATION_KEYS)

    @property
    def behavior_sections(self) -> list[BehaviorSettings]:
        """The `default_settings`, if there are any, and the settings of each listed behaviour."""
        sections = [self.default_settings, *self.behaviors.values()]
        return [section for section in sections if section is not None]

    @property
    def steered_parameters(self) -> set[str]:
        """The environment parameters that limits name with `by`."""
        limits = (limit for each in self.behavior_sections for limit in each.stat_limits)
        return {limit.by for limit in limits if limit.by}

    def with_checkpoint_settings(self, **changes: Any) -> Self:
        checkpoints = self.checkpoint_settings.model_copy(update=changes)
        return self.model_copy(update={"checkpoint_settings": checkpoints})

    def with_seed(self) -> Self:
        """Return the settings with a random seed, unless the user has set a seed."""
        if self.env_settings.seed != -1:
            return self
        env = self.env_settings.model_copy(update={"seed": secrets.randbelow(10_000)})
        return self.model_copy(update={"env_settings": env})

    def to_yaml(self) -> str:
        """Dump every setting, as YAML that loads back unchanged except for `force`."""
        data = self.model_dump(mode="json")
        data["checkpoint_settings"]["force"] = False  # Only the flag counts.
        if self.default_settings is not None:
            for behavior in data["behaviors"].values():
                for name in self.default_settings.reward_signals.by_key:
                    behavior["reward_signals"].setdefault(name, False)
        return write_document({"format_version": FORMAT_VERSION} | data)

    def measures_progress(self, behavior: str) -> bool:
        """Whether any lesson waits for a share of this behaviour's `max_steps`."""
        return any(
            criteria.measure == "progress" and criteria.behavior == behavior
            for parameter in self.environment_parameters.values()
            for lesson in parameter.curriculum
            if (criteria := lesson.completion_criteria)
        )

    def is_frozen(self, behavior: str) -> bool:
        settings = self.behaviors.get(behavior, self.default_settings)
        return settings is not None and settings.frozen_model is not None

    def for_behavior(self, name: str) -> BehaviorSettings:
        """Return the settings for a Unity Behavior Name.

        Raises:
            CorralError: The configuration neither lists the behaviour nor has `default_settings`.
        """
        if settings := self.behaviors.get(name, self.default_settings):
            return settings
        listed = ", ".join(map(repr, self.behaviors)) or "none"
        raise CorralError(
            f"The environment has a behavior named {name!r}, but the configuration lists {listed}. "
            "Make the key under `behaviors` match the Behavior Name in Unity, "
            "or add `default_settings`."
        )

    @model_validator(mode="after")
    def _check_steered_parameters(self) -> Self:
        """Several behaviours may share one limit, and then take turns to steer its parameter."""
        sections = {("behaviors", name): each for name, each in self.behaviors.items()}
        by_parameter: dict[str, Limit] = {}
        for keys, section in [(("default_settings",), self.default_settings), *sections.items()]:
            for limit in section.stat_limits if section else ():
                if limit.by and by_parameter.setdefault(limit.by, limit) != limit:
                    raise SettingError(
                        "each limit needs its own parameter", *keys, "limits", limit.stat, "by"
                    )
        return self

    @model_validator(mode="after")
    def _check_environment_parameters(self) -> Self:
        for name, parameter in self.environment_parameters.items():
            keys = "environment_parameters", name
            if non_ascii := [character for character in name if not character.isascii()]:
                raise SettingError(f"Unity reads only ASCII names, without {non_ascii[0]!r}", *keys)
            first = parameter.curriculum[0].value
            is_one_number = len(parameter.curriculum) == 1 and first.sampler_type == "constant"
            if name in self.steered_parameters and not (is_one_number and first.values[0] >= 0):
                raise SettingError(
                    "a limit steers this parameter, so give at most a number to start from, which "
                    "is not negative",
                    *keys,
                )
            for number, lesson in enumerate(parameter.curriculum[:-1]):
                criteria = lesson.completion_criteria
                assert criteria is not None
                where = (*keys, "curriculum", number, "completion_criteria")
                behavior = criteria.behavior
                settings = self.behaviors.get(behavior, self.default_settings)
                if settings is None:
                    nearest = nearest_name(behavior, self.behaviors)
                    listed = ", ".join(map(repr, self.behaviors)) or "none"
                    hint = f"Did you mean {nearest!r}?" if nearest else f"It lists {listed}"
                    raise SettingError(
                        f"lesson {lesson.name!r} waits for the behavior {behavior!r}, "
                        f"which is not under `behaviors`. {hint}",
                        *where,
                        "behavior",
                    )
                if settings.frozen_model:
                    raise SettingError(
                        f"{behavior!r} is frozen, so its lesson would never end", *where, "behavior"
                    )
                if criteria.measure == "elo" and settings.self_play is None:
                    raise SettingError(
                        f"{behavior!r} has no ELO without self_play", *where, "measure"
                    )
        return self
