"""Finding checkpoints and reading their headers, which needs no torch."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from trainer_service.config.overrides import Override
from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.core.protocol import Episode
from trainer_service.core.run_stats import Ledger
from trainer_service.core.specs import BehaviorSpec

SUFFIX = ".safetensors"
HEADER_KEY = "corral"


class DamagedCheckpointError(CorralError):
    """A file is not as it was written, so an earlier one may be used instead."""


@dataclass(frozen=True)
class CurriculumState:
    """What a checkpoint keeps of a curriculum.

    Attributes:
        settings: Each parameter's, as plain data.
        lessons: The number of each parameter's lesson.
        overrides: Values that were set by hand.
        rewards: By behaviour, of the last episodes of this lesson.
        smoothed: Each parameter's measure in this lesson, once it has one.
        stats: By behaviour and tag, the last values that were reported in this lesson.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)
    lessons: Mapping[str, int] = field(default_factory=dict)
    overrides: Mapping[str, float] = field(default_factory=dict)
    rewards: Mapping[str, Sequence[float]] = field(default_factory=dict)
    smoothed: Mapping[str, float] = field(default_factory=dict)
    stats: Mapping[str, Mapping[str, Sequence[float]]] = field(default_factory=dict)


@dataclass(frozen=True)
class SelfPlayState:
    """What a behaviour's checkpoint keeps of self-play, besides the snapshots' weights.

    Attributes:
        ratings: By the snapshot's number.
        saved_step: The step of the newest snapshot.
        learning_team: That of the whole run.
        turn_steps: The behaviour's steps since that team took over.
    """

    ratings: Mapping[int, float] = field(default_factory=dict)
    saved_step: int = 0
    learning_team: int | None = None
    turn_steps: int = 0


class StepCounts(NamedTuple):
    """How far a behaviour has come.

    Attributes:
        step: As in `BehaviorStats`.
        ledger: Where its decisions went.
        heard: How many of them each worker made, by its `Hello.instance`.
    """

    step: int = 0
    ledger: Ledger = Ledger()
    heard: Mapping[str, int] = {}


class Score(NamedTuple):
    """How good a policy was. A later lesson outranks any score in an earlier one.

    Attributes:
        lessons: How many had been completed, over all parameters.
        score: The mean return of the last 100 episodes, or under self-play the ELO.
    """

    lessons: int
    score: float


class CheckpointMetadata(BaseModel, frozen=True):
    """What a checkpoint says of itself.

    Attributes:
        format_version: Rises when an older release could no longer read the file. Format 2
            added the Unity package and tables to the spec, whose defaults describe format 1.
        spec: The behaviour's sensors and actions.
        settings: Its section of the configuration.
        step: Its step.
        policy_version: How many updates it has had.
        ledger: Where its decisions went.
        mean_reward: Over its last 100 episodes.
        created: In seconds since 1970.
        elapsed_s: The run's clock.
        is_interim: Whether it was taken by time, to last only until there are newer ones.
        heard: How many of the ledger's decisions each worker made, by its instance.
        episodes: How many have finished.
        recent_episodes: The last 100 of them.
        curriculum: That of the whole run.
        random: The state of each of NumPy's generators, by its purpose.
        self_play: The ratings and the turn, under self-play.
        overrides: The settings that were changed in the live run, by key.
        merit: Only in the best checkpoint: what it was chosen for.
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


def find_checkpoints(folder: Path) -> list[Path]:
    """List a behaviour's checkpoints, oldest first.

    Args:
        folder: The behaviour's, which need not exist.
    """
    pattern = re.compile(rf".+-(\d+){re.escape(SUFFIX)}")
    matches = ((pattern.fullmatch(path.name), path) for path in folder.glob(f"*{SUFFIX}"))
    return [path for _, path in sorted((int(m[1]), path) for m, path in matches if m)]


def read_metadata(path: Path) -> CheckpointMetadata:
    """Read a checkpoint's header alone.

    Args:
        path: The file.

    Raises:
        CorralError: It is missing, damaged, or of a format that this release does not know.
    """
    with open_checkpoint(path) as file:
        return parse_metadata(path, file.metadata() or {})


@contextmanager
def open_checkpoint(path: Path) -> Iterator[Any]:
    """Open a checkpoint with safetensors, and put that library's errors into our words.

    Args:
        path: The file.
    """
    if path.suffix == ".pt":
        raise CorralError(
            f"{path} is a checkpoint of ML-Agents, which says nothing of its sensors. Its model is "
            "the .onnx file beside it, and --resume, --initialize-from and init_path take it."
        )
    try:
        with safe_open(path, "np") as file:
            yield file
    except SafetensorError as error:
        raise DamagedCheckpointError(f"The checkpoint {path} is damaged: {error}.") from None
    except OSError as error:
        raise CorralError(f"Cannot read the checkpoint {path}: {error}") from None


def parse_metadata(path: Path, header: Mapping[str, str]) -> CheckpointMetadata:
    """Find the description in a header.

    Args:
        path: The file, for messages.
        header: Its metadata.

    Raises:
        CorralError: There is none, or it is of a format that this release does not know.
    """
    try:
        return CheckpointMetadata.model_validate_json(header.get(HEADER_KEY, "{}"))
    except (ValidationError, ProtocolError) as error:
        problems = error.errors() if isinstance(error, ValidationError) else []
        if any(problem["loc"] == ("format_version",) for problem in problems):
            raise CorralError(
                f"{path} was written by a newer corral. Upgrade to read it."
            ) from None
        raise DamagedCheckpointError(f"{path} is damaged, or not a corral checkpoint.") from None
