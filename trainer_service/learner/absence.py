"""Telling a behaviour that is no longer in the scene from one that only appears now and then."""

import time
from collections.abc import Callable, Iterable

_MAX_TICK_S = 1.0  # A longer silence of all behaviours is a pause, a restart or an update.
_GAPS_TO_WAIT = 2.0


class AbsenceDetector:
    """Measures each behaviour's silence, in the time during which others play."""

    def __init__(self, patience_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        """Start with none seen.

        Args:
            patience_s: The shortest silence after which a behaviour counts as absent.
            clock: In seconds.
        """
        self._patience_s, self._clock = patience_s, clock
        self._noted_s, self._played_s = clock(), 0.0
        self._seen_s: dict[str, float] = {}
        self._longest_gap_s: dict[str, float] = {}

    def note(self, behaviors: Iterable[str]) -> None:
        """Learn that some behaviours are at work.

        Args:
            behaviors: Their names.
        """
        now_s = self._clock()
        self._played_s += min(now_s - self._noted_s, _MAX_TICK_S)
        self._noted_s = now_s
        for name in behaviors:
            gap_s = self._played_s - self._seen_s.get(name, self._played_s)
            self._longest_gap_s[name] = max(gap_s, self._longest_gap_s.get(name, 0.0))
            self._seen_s[name] = self._played_s

    def is_absent(self, behavior: str) -> bool:
        """Say whether a behaviour has been silent for long, and longer than it has been before.

        Args:
            behavior: Its name.
        """
        usual_s = _GAPS_TO_WAIT * self._longest_gap_s.get(behavior, 0.0)
        return self._played_s - self._seen_s.get(behavior, 0.0) > max(self._patience_s, usual_s)
