"""Timing the workers' steps within an update, so that they are as fresh as they can be for free."""

import math
import time
from collections.abc import Callable

_FILL_MARGIN = 1.25  # Starting late would idle the learner, and starting early costs little.
_DRAFTS_PER_CYCLE = 4
_LEAST_DRAFT_GAP_S = 0.1  # A worker takes about 10 ms to load weights.


class Pacer:
    """Predicts each cycle of filling and updating from the one before.

    If an update takes longer than filling a buffer, the workers must wait in any case. They do
    better to wait at its start than at its end, and then to act with a draft: the weights as the
    update has them so far, which are much nearer to its result than the last published ones.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        """Start knowing nothing, so that the first update neither holds nor drafts.

        Args:
            clock: In seconds.
        """
        self.is_holding = False
        """Whether the workers should wait for the next draft."""
        self._clock = clock
        self._opened_s = self._began_s = clock()
        self._fill_s: float | None = None
        self._update_s = 0.0
        self._draft_s = self._draft_gap_s = math.inf

    @property
    def is_draft_due(self) -> bool:
        """Whether the running update should publish its weights now."""
        return self._clock() >= self._draft_s

    def note_full(self) -> None:
        """Learn that the buffer is full. Saying so again changes nothing."""
        if self._fill_s is None:
            self._fill_s = self._clock() - self._opened_s

    def begin_update(self) -> None:
        """Plan the update that takes the full buffer."""
        fill_s, self._fill_s = self._fill_s or 0.0, None
        self._opened_s = self._began_s = self._clock()
        if not self._update_s:
            return
        self._draft_gap_s = max(max(self._update_s, fill_s) / _DRAFTS_PER_CYCLE, _LEAST_DRAFT_GAP_S)
        spare_s = self._update_s - _FILL_MARGIN * fill_s
        self.is_holding = spare_s >= _LEAST_DRAFT_GAP_S
        self._draft_s = self._began_s + (spare_s if self.is_holding else self._draft_gap_s)

    def note_draft(self) -> None:
        """Learn that a draft has been published."""
        self._release()
        self._draft_s = self._clock() + self._draft_gap_s

    def end_update(self) -> None:
        """Learn that the update is over."""
        self._release()
        self._update_s, self._draft_s = self._clock() - self._began_s, math.inf

    def _release(self) -> None:
        if self.is_holding:
            self.is_holding, self._opened_s = False, self._clock()
