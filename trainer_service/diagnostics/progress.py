"""How a behaviour's return has moved since its lesson began."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from trainer_service.core.episode_stats import mean_return
from trainer_service.core.protocol import Episode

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


class ProgressTracker:
    """Averages blocks of episodes.

    Attributes:
        progress: None until there are enough blocks to compare.
    """

    def __init__(self, step: int) -> None:
        self.first_step = self._block_step = step
        self.progress: Progress | None = None
        self._start: MeanReturn | None = None
        self._episodes, self._blocks = list[Episode](), deque[MeanReturn](maxlen=_RECENT_BLOCKS)

    def add(self, episodes: Sequence[Episode], step: int, agents: float = 0) -> None:
        """A block waits for an episode for each agent, since the first to end are not typical."""
        self._episodes += episodes
        is_full = len(self._episodes) >= max(_BLOCK_EPISODES, agents)
        if not is_full or step - self._block_step < _BLOCK_STEPS:
            return
        block = MeanReturn(mean_return(self._episodes), _standard_error(self._episodes), step)
        self._episodes, self._block_step = [], step
        if self._start is None:
            self._start = block
            return
        self._blocks.append(block)
        if len(self._blocks) == _RECENT_BLOCKS:
            means, errors, _ = zip(*self._blocks, strict=True)
            recent = MeanReturn(fmean(means), math.hypot(*errors) / _RECENT_BLOCKS, step)
            best = max(recent, self.progress.best) if self.progress else recent
            self.progress = Progress(self._start, best, recent)


def _standard_error(episodes: Sequence[Episode]) -> float:
    own = [each.reward for each in episodes]
    shared = [each.group_reward for each in episodes if each.group_reward is not None]
    return math.sqrt(sum(np.var(part) / len(part) for part in (own, shared) if part))
