"""Saying something that keeps happening only now and then."""

import math
import time

_EVERY_S = 30.0


class Throttle:
    """Lets the first occurrence through, and then one in every half minute."""

    def __init__(self) -> None:
        """Start open."""
        self._next_s = -math.inf

    def admits(self) -> bool:
        """Say whether this occurrence is to be mentioned."""
        if is_due := (now_s := time.monotonic()) >= self._next_s:
            self._next_s = now_s + _EVERY_S
        return is_due
