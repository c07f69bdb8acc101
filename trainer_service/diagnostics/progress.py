"""How a behaviour's return has moved since its lesson began."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from trainer_service.core.protocol import Episode
from trainer_service.core.scoring.score import score_episodes

_MIN_BLOCK_EPISODES = 30
_MIN_BLOCK_STEPS = 2000
_RECENT_BLOCKS = 4
_IMPROVEMENT_ERRORS = 3.0  # A long run compares many means, so two errors would pass by chance.
_MIN_IMPROVEMENT = 0.02  # of the gain so far


class MeanReturn(NamedTuple):
    """The mean return of some episodes, group reward included, and the step when they ended."""

    mean: float
    standard_error: float
    step: int

    def exceeds(self, other: "MeanReturn", errors: float) -> bool:
        """Whether this mean is higher than the other by more than `errors` standard errors."""
        error = math.hypot(self.standard_error, other.standard_error)
        rounding = 1e-6 * abs(other.mean)
        return self.mean - other.mean > errors * error + rounding


class ReturnTrend(NamedTuple):
    """The first, the best and the latest mean return of a lesson."""

    start: MeanReturn
    best: MeanReturn
    recent: MeanReturn


@dataclass
class ProgressTracker:
    """Averages blocks of episodes, which must come in the order in which they began.

    Attributes:
        progress: None until there are enough blocks to compare.
        start: The first block.
        blocks: The latest blocks after the first.
        last_improvement: The last mean that was clearly above the previous such mean or the start.
    """

    first_step: int
    progress: ReturnTrend | None = None
    start: MeanReturn | None = None
    blocks: list[MeanReturn] = field(default_factory=list)
    last_improvement: MeanReturn | None = None

    def __post_init__(self) -> None:
        self._episodes: list[Episode] = []

    def add(self, episodes: Sequence[Episode], step: int) -> None:
        self._episodes += episodes
        last = self.blocks[-1] if self.blocks else self.start
        steps = step - (last.step if last else self.first_step)
        if len(self._episodes) < _MIN_BLOCK_EPISODES or steps < _MIN_BLOCK_STEPS:
            return
        score = score_episodes(self._episodes)
        if score is None:
            return
        self._episodes = []
        block = MeanReturn(score.mean, score.estimate.standard_error, step)
        if self.start is None:
            self.start = block
            return
        self.blocks = [*self.blocks, block][-_RECENT_BLOCKS:]
        if len(self.blocks) == _RECENT_BLOCKS:
            mean = fmean(each.mean for each in self.blocks)
            error = math.hypot(*(each.standard_error for each in self.blocks)) / _RECENT_BLOCKS
            recent = MeanReturn(mean, error, step)
            best = max(recent, self.progress.best) if self.progress else recent
            self.progress = ReturnTrend(self.start, best, recent)
            to_beat = self.last_improvement or self.start
            is_large = mean - to_beat.mean > _MIN_IMPROVEMENT * (mean - self.start.mean)
            if is_large and recent.exceeds(to_beat, _IMPROVEMENT_ERRORS):
                self.last_improvement = recent
