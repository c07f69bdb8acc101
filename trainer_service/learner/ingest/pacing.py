"""Keeping policy lag low without slowing the run, and measuring it."""

import math
import time
from collections.abc import Callable

import numpy as np

from trainer_service.core.protocol import SEND_INTERVAL_S
from trainer_service.core.trajectories import Trajectories

_FILL_MARGIN = 1.25  # Starting late would idle the learner, and starting early costs little.
_INTERIM_WEIGHTS_PER_CYCLE = 4
_MIN_INTERIM_GAP_S = 0.1  # A worker takes about 10 ms to load weights.
_WINDOW_INTERVAL_S = 0.03  # A window is two to four messages, which cost the learner 1 ms each.
_MAX_WINDOW_SHARE = 0.5
_TIMED_FRAGMENTS_PER_S = 64  # from all workers together
_MAX_SEND_INTERVAL_S = 4.0  # After 5 s, `RecentEpisodes` would take a player to have left.


def send_interval_s(workers: int) -> float:
    """Return how long each worker may gather a fragment, so that many do not starve training."""
    return min(_MAX_SEND_INTERVAL_S, max(SEND_INTERVAL_S, workers / _TIMED_FRAGMENTS_PER_S))


class Pacer:
    """Times the workers' steps within an update, from the previous fill and update times.

    If an update takes longer than filling a buffer, the workers must wait in any case. It is
    better that they wait at the update's start and then act with interim weights: the weights of
    the unfinished update, which are much nearer to its result. The first update has no times to go
    by, so it neither holds the workers nor broadcasts interim weights.

    Attributes:
        holds_workers: Whether the workers should wait for the next interim weights.
        interim_due_s: The clock time at which to broadcast the next interim weights.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.holds_workers = False
        self._clock = clock
        self._fill_began_s = clock()
        self._update_began_s = self._fill_began_s
        self._fill_s: float | None = None
        self._update_s = 0.0
        self._cycle_s = 0.0
        self._interim_gap_s = math.inf
        self.interim_due_s = math.inf

    def window_share(self, workers: int) -> float:
        """Return the least share of a buffer that all workers' windows together should hold.

        A wider window adds policy lag, but its messages are larger and so fewer. That pays once
        updates are so frequent, or workers so many, that messages would hold up training. The
        share is a power of two, since the workers must be told of each change.
        """
        if not (self._cycle_s and workers):
            return 0.0
        wanted = workers * _WINDOW_INTERVAL_S / self._cycle_s
        return min(_MAX_WINDOW_SHARE, 2.0 ** round(math.log2(wanted)))

    @property
    def load(self) -> float | None:
        """The last update's time over that of filling the buffer meanwhile, once both are known."""
        return self._update_s / self._fill_s if self._update_s and self._fill_s else None

    def record_buffer_full(self) -> None:
        """Note how long the buffer took to fill. Only the first call in each cycle counts."""
        if self._fill_s is None:
            self._fill_s = self._clock() - self._fill_began_s

    def begin_update(self) -> None:
        fill_s = self._fill_s or 0.0
        self._fill_s = None
        now_s = self._clock()
        self._fill_began_s = now_s
        self._update_began_s = now_s
        if not self._update_s:
            return
        self._cycle_s = max(self._update_s, fill_s)
        self._interim_gap_s = max(self._cycle_s / _INTERIM_WEIGHTS_PER_CYCLE, _MIN_INTERIM_GAP_S)
        spare_s = self._update_s - _FILL_MARGIN * fill_s
        self.holds_workers = spare_s >= _MIN_INTERIM_GAP_S
        self.interim_due_s = now_s + (spare_s if self.holds_workers else self._interim_gap_s)

    def record_interim_weights(self) -> None:
        self._release_workers()
        self.interim_due_s = self._clock() + self._interim_gap_s

    def end_update(self) -> None:
        self._release_workers()
        self._update_s = self._clock() - self._update_began_s
        self.interim_due_s = math.inf

    def _release_workers(self) -> None:
        if self.holds_workers:
            self.holds_workers = False
            self._fill_began_s = self._clock()


def mean_lag(trajectories: Trajectories, version: int) -> float:
    """Return the mean number of updates between the acting policies and this version."""
    return version - float(np.mean(trajectories.rows.policy_version[trajectories.decision]))
