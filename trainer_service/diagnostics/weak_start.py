"""Telling whether a run plays far worse at its start than the run that it was initialised from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trainer_service.core.protocol import Episode
from trainer_service.core.scoring.confidence import Estimate
from trainer_service.core.scoring.score import (
    MAX_RECENT_EPISODES,
    RECENT_EPISODES,
    Score,
    score_episodes,
)
from trainer_service.core.stats.run_stats import Finding

_MIN_EPISODES = 10
_LEVEL = 0.999  # The test is repeated as the first episodes come in.
_FAR_SHARE = 0.25  # A fall by this share of the source's score is far.


@dataclass(frozen=True)
class SourceScore:
    """The score of the checkpoint that a run is initialised from.

    Attributes:
        score: A score that ML-Agents recorded has no confidence interval.
        cause: The likeliest reason why the run might play worse, with its remedy.
        parameters: The values of the environment parameters that it was scored with, if known.
    """

    score: Score
    cause: str
    parameters: dict[str, tuple[float, ...]] = field(default_factory=dict)


@dataclass
class StartWatch:
    """Compares a run's first episodes with its source, and goes on while they are far worse.

    Attributes:
        source: None if there is nothing to compare with, or the comparison has ended.
    """

    source: SourceScore | None = None
    finding: Finding | None = None
    episodes: list[Episode] = field(default_factory=list)

    def add(self, episodes: Sequence[Episode], parameters: Mapping[str, tuple[float, ...]]) -> None:
        """Take in episodes in the order in which they began, and their environment parameters."""
        if self.source is None:
            return
        self.episodes += episodes
        score = score_episodes(self.episodes)
        if score is None:
            return
        source = self.source.score
        is_far = source.mean - score.mean > _far_margin(score, source)
        if self.finding is None and is_far and _is_clearly_below(score, source):
            self.finding = _report(score, self.source, self.source.parameters == parameters)
        if score.episodes >= RECENT_EPISODES or len(self.episodes) >= MAX_RECENT_EPISODES:
            self.episodes = []
            if not (self.finding and is_far):
                self.stop()

    def stop(self) -> None:
        self.source = None
        self.finding = None
        self.episodes = []


def _report(score: Score, source: SourceScore, is_same_task: bool) -> Finding:
    facts = (
        f"The run began with a score of {score.describe()}, and the checkpoint that it starts "
        f"from had {source.score.describe()}."
    )
    if is_same_task:
        return Finding("weak-start", "warning", f"{facts} {source.cause}")
    other_task = "The environment parameters may differ, which would explain the fall."
    return Finding("weak-start", "note", f"{facts} {other_task} Otherwise: {source.cause}")


def _is_clearly_below(score: Score, source: Score) -> bool:
    """Whether the score is significantly lower than the source's, by half the far margin."""
    if score.episodes < _MIN_EPISODES:
        return False
    # A few episodes may be alike by chance, so they are taken to vary as much as the source's.
    error = max(_deviation(score), _deviation(source)) / math.sqrt(score.episodes)
    raised_mean = score.mean + _far_margin(score, source) / 2
    raised = Estimate.from_error(raised_mean, error, score.episodes)
    return raised.is_clearly_below(source.estimate, _LEVEL)


def _far_margin(score: Score, source: Score) -> float:
    """Return how far below the source's score counts as far worse.

    A share of a score near zero is tiny, so the spread between episodes counts too.
    """
    if source.low is None:  # The source's score may be the mean of very few episodes.
        return max(_FAR_SHARE * abs(source.mean), _deviation(score))
    return max(_FAR_SHARE * abs(source.mean), _deviation(source) / 2)


def _deviation(score: Score) -> float:
    """Return the standard deviation between a score's episodes."""
    return score.estimate.standard_error * math.sqrt(score.episodes)
