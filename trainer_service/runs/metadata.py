"""The metadata in a checkpoint's header, and finding checkpoints. This needs no torch."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from trainer_service.config.overrides import Override
from trainer_service.core.episode_stats import mean_return
from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.core.protocol import LATEST_SNAPSHOT, Episode
from trainer_service.core.run_stats import Ledger
from trainer_service.core.specs import BehaviorSpec

SUFFIX = ".safetensors"
BY_SKILL = "-skill"
HEADER_KEY = "corral"
_NUMBERED = re.compile(rf".+-(\d+)({BY_SKILL})?{re.escape(SUFFIX)}")


class DamagedCheckpointError(CorralError):
    """A checkpoint is corrupt, so an earlier one may be used instead."""


@dataclass(frozen=True)
class CurriculumState:
    """The curriculum as a checkpoint stores it.

    Attributes:
        settings: Each parameter's settings, as plain data.
        lessons: The number of each parameter's lesson.
        overrides: Values from `corral set`.
        rewards: The last episode rewards of the current lesson, by behaviour.
        smoothed: Each parameter's smoothed measure in the current lesson, once it has one.
        stats: The last watched statistics of the current lesson, by behaviour and tag.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)
    lessons: Mapping[str, int] = field(default_factory=dict)
    overrides: Mapping[str, float] = field(default_factory=dict)
    rewards: Mapping[str, Sequence[float]] = field(default_factory=dict)
    smoothed: Mapping[str, float] = field(default_factory=dict)
    stats: Mapping[str, Mapping[str, Sequence[float]]] = field(default_factory=dict)


@dataclass(frozen=True)
class SelfPlayState:
    """Self-play as a behaviour's checkpoint stores it, apart from the snapshots' weights.

    Attributes:
        ratings: Elo ratings by snapshot number.
        saved_step: The step of the newest snapshot.
        learning_team: The team that is learning, across the whole run.
        turn_steps: The behaviour's steps since that team took over.
    """

    ratings: Mapping[int, float] = field(default_factory=dict)
    saved_step: int = 0
    learning_team: int | None = None
    turn_steps: int = 0


class StepCounts(NamedTuple):
    """A behaviour's step and ledger, with the ledger's decisions by `Hello.instance`."""

    step: int = 0
    ledger: Ledger = Ledger()
    decisions_by_worker: Mapping[str, int] = {}


class Score(NamedTuple):
    """The rank of a policy. A later lesson outranks any score in an earlier one.

    Attributes:
        lessons: The number of completed lessons, over all parameters.
        score: The mean return of the last 100 episodes, or under self-play the Elo rating.
    """

    lessons: int
    score: float


class CheckpointMetadata(BaseModel, frozen=True):
    """The JSON in a checkpoint's header. The field names are part of the stored format.

    Attributes:
        format_version: Rises when an older release could no longer read the file. Format 2
            added the Unity package and tables to the spec, whose defaults describe format 1.
        settings: The behaviour's section of the configuration.
        policy_version: The number of finished updates.
        mean_reward: Over the last 100 episodes.
        created: In seconds since 1970.
        is_interim: Whether the checkpoint was taken by time, to last only until newer ones exist.
        heard: The ledger's decisions by `Hello.instance`.
        episodes: The number of finished episodes.
        random: The state of each NumPy generator, by its purpose.
        overrides: The settings that `corral set` has changed, by key.
        merit: The score, only in the best checkpoint and in those that are kept by skill.
        run_name: The last part of the run id.
    """

    format_version: Literal[1, 2] = 2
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
    overrides: Mapping[str, Override] = {}
    merit: Score | None = None
    run_name: str = ""

    @property
    def score(self) -> float | None:
        """The Elo rating under self-play, or else the mean return of the recent episodes."""
        if self.self_play and LATEST_SNAPSHOT in self.self_play.ratings:
            return self.self_play.ratings[LATEST_SNAPSHOT]
        return mean_return(self.recent_episodes) if self.recent_episodes else None


def find_checkpoints(folder: Path, *, by_skill: bool = False) -> list[Path]:
    """List the checkpoints in a behaviour's folder, which need not exist, oldest first.

    Args:
        by_skill: List the policies that are kept for their scores, and not those to resume from.
    """
    matches = ((_NUMBERED.fullmatch(path.name), path) for path in folder.glob(f"*{SUFFIX}"))
    found = ((int(m[1]), path) for m, path in matches if m and bool(m[2]) == by_skill)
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
        return CheckpointMetadata.model_validate_json(header.get(HEADER_KEY, "{}"))
    except (ValidationError, ProtocolError) as error:
        problems = error.errors() if isinstance(error, ValidationError) else []
        if any(problem["loc"] == ("format_version",) for problem in problems):
            raise CorralError(
                f"{path} was written by a newer corral. Upgrade to read it."
            ) from None
        raise DamagedCheckpointError(f"{path} is damaged, or not a corral checkpoint.") from None
