"""Showing text that comes from outside."""

import math
import time


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a player cannot drive a terminal.

    Args:
        text: Its line breaks are kept.
    """
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


_EVERY_S = 30.0


class Throttle:
    """Lets the first occurrence through, and then one in every half minute."""

    def __init__(self) -> None:
        """Start open."""
        self._next_s = -math.inf

    def is_due(self) -> bool:
        """Say whether this occurrence is to be mentioned."""
        if is_due := (now_s := time.monotonic()) >= self._next_s:
            self._next_s = now_s + _EVERY_S
        return is_due
