"""The record of a search, from which it resumes. It is JSON, since Ray Tune's own is a pickle."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError, model_validator

from corral.tuning.ranges import Range
from trainer_service.core.errors import CorralError
from trainer_service.core.output.files import write_atomically
from trainer_service.core.scoring.confidence import Estimate

_LESSON_WEIGHT = 1e9


class Progress(BaseModel, frozen=True):
    """How far a trial has come.

    Attributes:
        percent: Of `max_steps`, for its slowest behaviour.
        score: The mean of the behaviours' scores. It is 0 under self-play, since each trial's
            ratings are against opponents of its own.
        lessons: How many have been completed.
        standard_error: The score's, or 0 if it is unknown.
        is_interrupted: Whether the trial has been saved and stopped, to be resumed.
    """

    percent: int = 0
    score: float = 0.0
    lessons: int = 0
    standard_error: float = 0.0
    is_interrupted: bool = False

    @property
    def objective(self) -> float:
        """One number to maximise, in which a later lesson outranks any score."""
        return self.lessons * _LESSON_WEIGHT + self.score


class Trial(BaseModel):
    """One run of a search.

    Attributes:
        share: Under self-play, its share of the points against the other finished trials.
    """

    name: str
    values: dict[str, Any]
    state: Literal["unfinished", "finished", "stopped early", "failed"] = "unfinished"
    progress: Progress | None = None
    error: str = ""
    share: Estimate | None = None


class Study(BaseModel):
    """A search's ranges, its seed, the settings that its trials share, and its trials."""

    ranges: list[Range]
    seed: int
    settings: dict[str, Any] | None = None
    trials: list[Trial] = []

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        """A value becomes a `--set`, so a record from elsewhere must not bring its own."""
        ranges = {each.key: each for each in self.ranges}
        for values in (trial.values for trial in self.trials):
            if values.keys() != ranges.keys() or not all(
                ranges[k].holds(values[k]) for k in values
            ):
                raise ValueError("a trial has values outside the ranges")
        return self

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except OSError as error:
            raise CorralError(f"There is no search to resume: {path}: {error.strerror}.") from None
        except ValidationError:
            raise CorralError(f"{path} is damaged.") from None

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=2).encode())

    def ranking(self) -> list[Trial]:
        """List the trials from the best. One that went further outranks one that stopped."""

        def rank(trial: Trial) -> tuple[float, ...]:
            progress = trial.progress if trial.state != "failed" else None
            if progress is None:
                return (-1,)
            score = trial.share.mean if trial.share else progress.score
            return progress.percent, progress.lessons, score

        return sorted(self.trials, key=rank, reverse=True)
