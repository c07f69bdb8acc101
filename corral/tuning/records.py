"""A search and its trials as plain data, which is also the format of `trials.json`."""

import math
from typing import Any, Literal, Self

from pydantic import BaseModel, model_validator

from corral.tuning.ranges import Range
from trainer_service.core.scoring.confidence import Estimate

STAGE_PERCENT = 5
"""A trial is measured each time that it has trained this much more of `max_steps`."""

_LESSON_WEIGHT = 1e9
_BREACH_WEIGHT = 1e6

State = Literal["unfinished", "finished", "stopped early", "failed"]


class StatGoal(BaseModel, frozen=True):
    """A stat of the scene by which trials are ranked, in place of their score."""

    stat: str
    is_lower_better: bool

    @property
    def sign(self) -> int:
        return -1 if self.is_lower_better else 1


class Measurement(BaseModel, frozen=True):
    """How well a trial played at one point of its training.

    Attributes:
        percent: The share of `max_steps` that the trial's slowest behaviour had trained.
        score: The mean of the behaviours' scores. It is 0 under self-play, since each trial's
            ratings are against opponents of its own. Under a `StatGoal` it is the stat, with the
            goal's sign.
        excess: How far the trial's limits are broken, or 0 if they all hold.
        lessons: The number of lessons that the trial had completed.
        standard_error: The standard error of the score, or 0 if that is unknown.
    """

    percent: int = 0
    score: float = 0.0
    lessons: int = 0
    standard_error: float = 0.0
    excess: float = 0.0

    @property
    def stage(self) -> int:
        """`percent`, rounded down to a multiple of `STAGE_PERCENT`, so that trials compare."""
        return self.percent - self.percent % STAGE_PERCENT

    @property
    def is_final(self) -> bool:
        return self.percent >= 100

    @property
    def objective(self) -> float:
        """One number to maximise, in which a later lesson outranks any score.

        Limits count only at the end, since a trial may well break them while it learns.
        """
        breach = 1 + math.log1p(self.excess) if self.excess and self.is_final else 0.0
        return self.lessons * _LESSON_WEIGHT - breach * _BREACH_WEIGHT + self.score


class TrialRecord(BaseModel, frozen=True):
    """One run of a search.

    Attributes:
        values: The value of each searched setting, by the key of its range.
        progress: The trial's latest measurement.
        share: Under self-play, the trial's share of the points against the other finished trials.
    """

    name: str
    values: dict[str, Any]
    state: State = "unfinished"
    progress: Measurement | None = None
    error: str = ""
    share: Estimate | None = None


class SearchRecord(BaseModel, frozen=True):
    """A search's ranges, its seed and its trials.

    Attributes:
        settings: The settings that all trials share. Release 0.2.0 did not store them.
    """

    ranges: list[Range]
    seed: int
    settings: dict[str, Any] | None = None
    goal: StatGoal | None = None
    trials: list[TrialRecord] = []

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        """Refuse values outside the ranges, since a value can name a plugin to import."""
        keys = {searched.key for searched in self.ranges}
        for trial in self.trials:
            if trial.values.keys() != keys:
                raise ValueError(f"{trial.name} has other settings than the ranges")
            if not all(searched.holds(trial.values[searched.key]) for searched in self.ranges):
                raise ValueError(f"{trial.name} has values outside the ranges")
        return self

    def in_state(self, state: State) -> list[TrialRecord]:
        return [trial for trial in self.trials if trial.state == state]

    def ranking(self) -> list[TrialRecord]:
        """List the trials, best first. A trial that trained for longer outranks any score."""
        return sorted(self.trials, key=_rank, reverse=True)


def _rank(trial: TrialRecord) -> tuple[float, ...]:
    if trial.state == "failed" or trial.progress is None:
        return (-1,)
    score = trial.share.mean if trial.share else trial.progress.score
    return trial.progress.percent, trial.progress.lessons, -trial.progress.excess, score
