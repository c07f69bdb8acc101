"""How other threads wake a worker's loop."""

from contextlib import suppress
from queue import Empty, SimpleQueue


class Doorbell:
    """Remembers a ring until it is heard. It rings every tick, and costs less than an Event."""

    def __init__(self) -> None:
        """Start silent."""
        self._rings: SimpleQueue[None] = SimpleQueue()

    def ring(self) -> None:
        """End the present wait, or the next."""
        self._rings.put(None)

    def wait(self, timeout_s: float) -> None:
        """Sleep until there has been a ring since the last wait.

        Args:
            timeout_s: The longest to sleep.
        """
        with suppress(Empty):
            self._rings.get(timeout=timeout_s)
        while not self._rings.empty():
            self._rings.get()
