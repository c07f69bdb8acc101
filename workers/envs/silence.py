"""Timing how long another process has said nothing."""

import time

_LONGEST_GLANCE_S = 2.0


class SilenceTimer:
    """Counts only time in which it was being asked, so nobody is blamed for our own suspension."""

    def __init__(self) -> None:
        """Start at 0."""
        self.reset()

    def reset(self) -> None:
        """Start again."""
        self._seconds, self._asked_s = 0.0, time.monotonic()

    def seconds(self) -> float:
        """Return its length. This must be asked at least once a second."""
        then_s, self._asked_s = self._asked_s, time.monotonic()
        self._seconds += min(self._asked_s - then_s, _LONGEST_GLANCE_S)
        return self._seconds
