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
_FAR_SHARE = 0.25  # of the source's score


@dataclass(frozen=True)
class SourceScore:
    """How well the checkpoint played that a run starts from.

    Attributes:
        score: ML-Agents gives it no interval.
        cause: The likeliest reason for a fall, with its cure.
        parameters: The values of the environment parameters that it was scored with, if known.
    """

    score: Score
    cause: str
    parameters: dict[str, tuple[float, ...]] = field(default_factory=dict)


@dataclass
class StartWatch:
    """Judges a run's first episodes, and if they are far worse, later ones until they recover.

    Attributes:
        source: None if there is nothing to compare with, or no longer.
    """

    source: SourceScore | None = None
    finding: Finding | None = None
    episodes: list[Episode] = field(default_factory=list)

    def add(self, episodes: Sequence[Episode], parameters: Mapping[str, tuple[float, ...]]) -> None:
        """Take in episodes in the order in which they began, and their environment parameters."""
        if self.source is None:
            return
        self.episodes += episodes
        if (score := score_episodes(self.episodes)) is None:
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
        self.source = self.finding = None
        self.episodes = []


def _report(score: Score, source: SourceScore, is_same_task: bool) -> Finding:
    other_task = "Its environment parameters may differ, which would explain it. Otherwise: "
    return Finding(
        "weak-start",
        "warning" if is_same_task else "note",
        f"It began with a score of {score.describe()}, and the checkpoint that it starts from had "
        f"{source.score.describe()}. {'' if is_same_task else other_task}{source.cause}",
    )


def _is_clearly_below(score: Score, source: Score) -> bool:
    """A few episodes may be alike by chance, so they are taken to vary as much as the source's."""
    if score.episodes < _MIN_EPISODES:
        return False
    error = max(_deviation(score), _deviation(source)) / math.sqrt(score.episodes)
    raised = score.mean + _far_margin(score, source) / 2
    return Estimate.from_error(raised, error, score.episodes).is_clearly_below(
        source.estimate, _LEVEL
    )


def _far_margin(score: Score, source: Score) -> float:
    """A share of a score near zero is no distance, so the spread between episodes counts too."""
    if source.low is None:  # It may be the mean of very few episodes.
        return max(_FAR_SHARE * abs(source.mean), _deviation(score))
    return max(_FAR_SHARE * abs(source.mean), _deviation(source) / 2)


def _deviation(score: Score) -> float:
    return score.estimate.standard_error * math.sqrt(score.episodes)
