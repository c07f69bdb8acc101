"""How a behaviour's return has moved since its lesson began."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from trainer_service.core.protocol import Episode
from trainer_service.core.scoring.score import score_episodes

_BLOCK_EPISODES, _BLOCK_STEPS = 30, 2000  # A block has at least so many of both.
_RECENT_BLOCKS = 4


class MeanReturn(NamedTuple):
    """The mean over some episodes, group reward included, and the step of the last of them."""

    mean: float
    standard_error: float
    step: int

    def exceeds(self, other: "MeanReturn", errors: float) -> bool:
        """Whether this is higher by more than so many standard errors of the difference."""
        error = math.hypot(self.standard_error, other.standard_error)
        return self.mean - other.mean > errors * error + 1e-6 * abs(other.mean)


class Progress(NamedTuple):
    """A lesson's first, best and latest returns."""

    start: MeanReturn
    best: MeanReturn
    recent: MeanReturn


@dataclass
class ProgressTracker:
    """Averages blocks of episodes, which must come in the order in which they began.

    Attributes:
        progress: None until there are enough blocks to compare.
    """

    first_step: int
    progress: Progress | None = None
    start: MeanReturn | None = None
    blocks: list[MeanReturn] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._episodes: list[Episode] = []

    def add(self, episodes: Sequence[Episode], step: int) -> None:
        self._episodes += episodes
        last = self.blocks[-1] if self.blocks else self.start
        steps = step - (last.step if last else self.first_step)
        if len(self._episodes) < _BLOCK_EPISODES or steps < _BLOCK_STEPS:
            return
        if (score := score_episodes(self._episodes)) is None:
            return
        self._episodes = []
        block = MeanReturn(score.mean, score.estimate.standard_error, step)
        if self.start is None:
            self.start = block
            return
        self.blocks = [*self.blocks, block][-_RECENT_BLOCKS:]
        if len(self.blocks) == _RECENT_BLOCKS:
            means, errors, _ = zip(*self.blocks, strict=True)
            recent = MeanReturn(fmean(means), math.hypot(*errors) / _RECENT_BLOCKS, step)
            best = max(recent, self.progress.best) if self.progress else recent
            self.progress = Progress(self.start, best, recent)
