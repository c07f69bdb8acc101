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
    """Holds the first signal received, if any."""

    received: signal.Signals | None = None

    @property
    def exit_code(self) -> int:
        """0 after Ctrl-C or no signal; otherwise 128 + signal, so that a scheduler requeues."""
        return 0 if self.received in (None, signal.SIGINT) else 128 + self.received


@contextmanager
def catch_signals() -> Iterator[StopRequest]:
    """Record signals instead of exiting, so that no signal can interrupt a save."""
    request = StopRequest()

    def record_signal(number: int, _frame: object) -> None:
        request.received = request.received or signal.Signals(number)

    # Under nohup SIGHUP is ignored, and must stay so.
    caught = [s for s in _SIGNALS if s.name != "SIGHUP" or signal.getsignal(s) != signal.SIG_IGN]
    if threading.current_thread() is not threading.main_thread():
        caught = []  # Only the main thread gets signals.
    previous = {number: signal.signal(number, record_signal) for number in caught}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
