"""A lock that a busy thread cannot keep to itself."""

import threading


class FairLock:
    """Goes to a thread that waits, even if the one that lets go asks for it again at once."""

    def __init__(self) -> None:
        """Start free."""
        self._next_in_line, self._held = threading.Lock(), threading.Lock()

    def __enter__(self) -> None:
        with self._next_in_line:
            self._held.acquire()

    def __exit__(self, *_exception: object) -> None:
        self._held.release()
