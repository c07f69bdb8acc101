"""Logging helpers: escaping untrusted text, and rate-limiting repeated messages."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

_THROTTLE_INTERVAL_S = 30.0


def printable(text: str) -> str:
    """Escape control characters but newlines, so that untrusted text cannot drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


class Throttle:
    """A rate limiter that allows the first event, and then one in every 30 seconds."""

    def __init__(self) -> None:
        self._next_s = -math.inf

    def is_due(self) -> bool:
        """Return whether to log this event. A true result starts the next interval."""
        now_s = time.monotonic()
        if now_s < self._next_s:
            return False
        self._next_s = now_s + _THROTTLE_INTERVAL_S
        return True


@contextmanager
def without_warnings() -> Iterator[None]:
    """Silence the log while reading something whose warnings are shown at another time."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)
