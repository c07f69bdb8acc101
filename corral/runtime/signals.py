"""Turning Ctrl-C and SIGTERM into a request to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# SIGHUP, which Windows lacks, comes when a terminal or an SSH session closes.
_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@dataclass
class StopRequest:
    """The first signal that came, if any."""

    received: signal.Signals | None = None

    @property
    def exit_code(self) -> int:
        """0 after Ctrl-C; after another signal, a code that tells a scheduler to run it again."""
        return 0 if self.received in (None, signal.SIGINT) else 128 + self.received


@contextmanager
def catching_signals() -> Iterator[StopRequest]:
    """Note signals instead of dying of them, so that none can interrupt a save."""
    request = StopRequest()

    def note(number: int, _frame: object) -> None:
        request.received = request.received or signal.Signals(number)

    # Under nohup SIGHUP is ignored, and must stay so.
    caught = [s for s in _SIGNALS if s.name != "SIGHUP" or signal.getsignal(s) != signal.SIG_IGN]
    if threading.current_thread() is not threading.main_thread():
        caught = []  # Only the main thread gets signals.
    previous = {number: signal.signal(number, note) for number in caught}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
