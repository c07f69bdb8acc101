"""The metadata in a checkpoint's header, and finding checkpoints. This needs no torch."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, Literal, NamedTuple

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from trainer_service.config.auto import Measurements
from trainer_service.config.limits import read_limits
from trainer_service.config.overrides import Override
from trainer_service.config.parameters import LessonSettings
from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.core.protocol import Contestant, Episode
from trainer_service.core.scoring.limits import Limit
from trainer_service.core.scoring.score import Rank, Score
from trainer_service.core.scoring.tally import Games
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.stats.run_stats import Ledger
from trainer_service.runs import older_formats

FORMAT_VERSION: Final = 3
SUFFIX = ".safetensors"
BY_SKILL = "-skill"
HEADER_KEY = "corral"
_NUMBERED = re.compile(rf".+-(?P<step>\d+)(?P<skill>{BY_SKILL})?{re.escape(SUFFIX)}")


class DamagedCheckpointError(CorralError):
    """A checkpoint is corrupt, so an earlier checkpoint may be used instead."""


@dataclass(frozen=True)
class CurriculumState:
    """The curriculum as a checkpoint stores it.

    Attributes:
        settings: Each parameter's settings, as plain data.
        lessons: The number of each parameter's lesson.
        overrides: Values from `corral set`.
        episodes: The last episodes of the current lesson, by behaviour.
        smoothed: Each parameter's smoothed measure in the current lesson, once it is measured.
        stats: The last watched statistics of the current lesson, by behaviour and tag.
        weights: The value of each parameter that a limit steers.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)
    lessons: Mapping[str, int] = field(default_factory=dict)
    overrides: Mapping[str, float] = field(default_factory=dict)
    episodes: Mapping[str, Sequence[Episode]] = field(default_factory=dict)
    smoothed: Mapping[str, float] = field(default_factory=dict)
    stats: Mapping[str, Mapping[str, Sequence[float]]] = field(default_factory=dict)
    weights: Mapping[str, float] = field(default_factory=dict)

    def in_force(self) -> dict[str, LessonSettings]:
        """Return each parameter's lesson, or the value that it was set to by hand."""
        lessons = {
            name: self.settings[name]["curriculum"][number] | {"completion_criteria": None}
            for name, number in self.lessons.items()
            if name in self.settings
        }
        for name, value in self.overrides.items():
            if name not in self.weights:
                lessons[name] = {"name": "corral set", "value": value}
        return {name: LessonSettings.model_validate(each) for name, each in lessons.items()}


OutsideResults = Mapping[int, Mapping[int, Sequence[float]]]
"""The points of the last games, by the outside model's number and by the behaviour's own team."""


class MatchRecord(NamedTuple):
    """The games of one team against one opponent, on the policy's way to a snapshot."""

    snapshot: int
    opponent: Contestant
    team: int
    games: Games


@dataclass(frozen=True)
class SelfPlayState:
    """Self-play as a behaviour's checkpoint stores it, apart from the snapshots' weights.

    Attributes:
        ratings: Elo ratings by snapshot number.
        saved_step: The step of the newest snapshot.
        learning_team: The team that is learning, across the whole run.
        turn_steps: The behaviour's steps since that team took over.
        games: How many games have ended, of which `decided_games` had a winner.
        results: The points of the last games that were rated.
        steps: The step of each snapshot. Older formats lack it.
    """

    ratings: Mapping[int, float] = field(default_factory=dict)
    saved_step: int = 0
    learning_team: int | None = None
    turn_steps: int = 0
    games: int = 0
    decided_games: int = 0
    results: Sequence[float] = ()
    steps: Mapping[int, int] = field(default_factory=dict)
    records: Sequence[MatchRecord] = ()


class SteeringState(NamedTuple):
    """What a behaviour has learned about a parameter that one of its limits steers.

    Attributes:
        unit: The size of a step's reward when steering began, or 0 before that.
        last_excess: How far the stat was past its limit, in its own units, in the last round.
        rounds_at_greatest: The latest rounds in which even the greatest weight did not do.
        products: [2, 3] The normal equations of the return against the stat and the weighted stat.
    """

    unit: float = 0.0
    last_excess: float = 0.0
    highest_weight: float = 0.0
    rounds_at_greatest: int = 0
    products: Sequence[Sequence[float]] = ((0.0, 0.0, 0.0), (0.0, 0.0, 0.0))


class StepCounts(NamedTuple):
    """A behaviour's step and ledger, with the ledger's decisions by `Hello.instance`."""

    step: int = 0
    ledger: Ledger = Ledger()
    decisions_by_worker: Mapping[str, int] = {}


class CheckpointMetadata(BaseModel, frozen=True):
    """The JSON in a checkpoint's header. The field names are part of the stored format.

    Attributes:
        format_version: Rises when an older release could no longer read the file. See
            `older_formats`.
        settings: The behaviour's section of the configuration.
        policy_version: The number of finished updates.
        mean_reward: The mean over `recent_episodes`.
        created: When the checkpoint was taken, in seconds since 1970.
        is_interim: Whether the checkpoint was taken by time, to last only until newer ones exist.
        heard: The ledger's decisions by `Hello.instance`.
        episodes: The number of finished episodes.
        random: The state of each NumPy generator, by its purpose.
        overrides: The settings that `corral set` has changed, by key.
        score: With a `rank`, this policy's own score. Otherwise the last episodes' score.
        rank: Set only in the best checkpoint and in the scored skill levels.
        run_name: The last part of the run id.
        run_uuid: Tells the run from every other run, whatever its name, and lasts over resumes.
        due_step: The step at which the checkpoint was due, a little before it could be taken.
        end_step: The step at which training was expected to end. Older formats lack it.
        scene: What `--auto` and the end of training have measured.
        steering: By steered parameter.
        simulation: The settings that decide how the scene behaves, by section and key.
        mlagents_fingerprint: Identifies the `checkpoint.pt` that lay in the behaviour's folder. It
            is empty if there was no such file, and None if that is unknown.
        evidence: What the findings rest on, apart from the arrays in `Checkpoint.evidence`.
    """

    format_version: Literal[1, 2, 3] = FORMAT_VERSION
    spec: BehaviorSpec
    settings: dict[str, Any]
    step: int
    policy_version: int
    ledger: Ledger
    mean_reward: float | None
    created: float
    elapsed_s: float
    is_interim: bool
    heard: Mapping[str, int]
    episodes: int
    recent_episodes: Sequence[Episode]
    curriculum: CurriculumState
    random: Mapping[str, Any]
    self_play: SelfPlayState | None = None
    outside_results: OutsideResults = {}
    overrides: Mapping[str, Override] = {}
    score: Score | None = None
    rank: Rank | None = None
    run_name: str = ""
    run_uuid: str = ""
    due_step: int | None = None
    end_step: int | None = None
    scene: Measurements = Measurements()
    simulation: Mapping[str, Mapping[str, Any]] = {}
    mlagents_fingerprint: str | None = None
    evidence: Mapping[str, Any] = {}
    steering: Mapping[str, SteeringState] = {}

    @property
    def limits(self) -> list[Limit]:
        return read_limits(self.settings.get("limits", {}))

    @property
    def has_mean_actions(self) -> bool:
        """Whether the model takes the mean of its continuous actions, instead of a sample."""
        chosen: bool | None = self.settings.get("mean_actions")
        return bool(self.settings.get("smoothness")) if chosen is None else chosen


def find_checkpoints(folder: Path, *, by_skill: bool = False) -> list[Path]:
    """List the checkpoints in a behaviour's folder, which need not exist, oldest first.

    Args:
        by_skill: List the skill levels, instead of the checkpoints to resume from.
    """
    found = []
    for path in folder.glob(f"*{SUFFIX}"):
        match = _NUMBERED.fullmatch(path.name)
        if match and bool(match["skill"]) == by_skill:
            found.append((int(match["step"]), path))
    return [path for _, path in sorted(found)]


def step_of(checkpoint: Path) -> int:
    """Read the step from the name of a file that `find_checkpoints` has listed."""
    return int(checkpoint.stem.removesuffix(BY_SKILL).rpartition("-")[2])


def read_metadata(path: Path) -> CheckpointMetadata:
    """Read only the header, or raise `CorralError` if the file is missing, damaged or too new."""
    with open_checkpoint(path) as file:
        return parse_metadata(path, file.metadata() or {})


@contextmanager
def open_checkpoint(path: Path) -> Iterator[Any]:
    """Open a checkpoint with safetensors, turning that library's errors into `CorralError`."""
    if path.suffix == ".pt":
        raise CorralError(
            f"{path} is a checkpoint of ML-Agents, which says nothing of its sensors. Its model is "
            "the .onnx file beside it, and --resume, --initialize-from and init_path take it."
        )
    if path.suffix == ".onnx":
        raise CorralError(f"{path} is a model. Name its checkpoint, a {SUFFIX} file, or its run.")
    try:
        with safe_open(path, "np") as file:
            yield file
    except SafetensorError as error:
        raise DamagedCheckpointError(f"The checkpoint {path} is damaged: {error}.") from None
    except OSError as error:
        raise CorralError(f"Cannot read the checkpoint {path}: {error}") from None


def parse_metadata(path: Path, header: Mapping[str, str]) -> CheckpointMetadata:
    try:
        fields = json.loads(header.get(HEADER_KEY, "{}"))
        if fields["format_version"] < FORMAT_VERSION:
            fields = older_formats.upgrade(fields, run=path.absolute().parent.parent)
        return CheckpointMetadata.model_validate(fields)
    except (ValueError, LookupError, TypeError, RecursionError, ProtocolError) as error:
        problems = error.errors() if isinstance(error, ValidationError) else []
        if any(problem["loc"] == ("format_version",) for problem in problems):
            raise CorralError(
                f"{path} was written by a newer corral. Upgrade to read it."
            ) from None
        raise DamagedCheckpointError(f"{path} is damaged, or not a corral checkpoint.") from None
