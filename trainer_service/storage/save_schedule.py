"""When a behaviour's next checkpoint is due."""

import time
from collections.abc import Callable

_RETRY_S = 10.0


class SaveSchedule:
    """Goes by steps, by time and by request, and tries again after a failure.

    Attributes:
        next_step: The next multiple of the interval.
        retry_after_s: The pause after a failure.
    """

    def __init__(
        self, step: int, interval: int, seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """Start with nothing to save.

        Args:
            step: Where the behaviour starts.
            interval: Steps between two lasting checkpoints.
            seconds: The longest time between any two.
            clock: In seconds.
        """
        self._interval, self._seconds, self._clock = interval, seconds, clock
        self.next_step = (step // interval + 1) * interval
        self._saved_step, self._due_s, self._retry_s = step, clock() + seconds, 0.0
        self.retry_after_s, self._owes_lasting = min(_RETRY_S, seconds), False

    @property
    def is_interim(self) -> bool:
        """Whether only the time makes it due."""
        return not self._owes_lasting

    def request(self) -> None:
        """Make a lasting checkpoint due."""
        self._owes_lasting = True

    def hasten(self) -> None:
        """Make an interim checkpoint due, whether or not the step has moved."""
        self._saved_step, self._due_s = -1, 0.0

    def is_due(self, step: int) -> bool:
        """Say whether to save now.

        Args:
            step: The present one.
        """
        if step >= self.next_step:
            self.next_step = (step // self._interval + 1) * self._interval
            self.request()
        is_time = self._clock() >= self._due_s and step != self._saved_step
        return (self._owes_lasting or is_time) and self._clock() >= self._retry_s

    def note_saved(self, step: int, *, is_interim: bool = False) -> None:
        """Learn of a checkpoint.

        Args:
            step: Its step.
            is_interim: If so, a request that came meanwhile still stands.
        """
        self._saved_step, self._due_s = step, self._clock() + self._seconds
        self._owes_lasting &= is_interim

    def note_failed(self) -> None:
        """Learn that the one that is due could not be written, or its models could not."""
        self.hasten()
        self._retry_s = self._clock() + self.retry_after_s
