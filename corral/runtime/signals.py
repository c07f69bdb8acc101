"""Turning Ctrl-C, SIGTERM and a closing console into a request to stop."""

import ctypes
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

_FROM_KEYBOARD = ("SIGINT", "SIGBREAK")  # Ctrl-C, and Ctrl-Break on Windows
# SIGHUP, which Windows lacks, comes when a terminal or an SSH session closes.
_STOP_SIGNALS = (*_FROM_KEYBOARD, "SIGTERM", "SIGHUP")
_CLOSING_EVENTS = (2, 5, 6)  # Windows' CTRL_CLOSE_EVENT, CTRL_LOGOFF_EVENT and CTRL_SHUTDOWN_EVENT


@dataclass
class StopRequest:
    """Holds the first signal received, if any."""

    received: signal.Signals | None = None

    @property
    def exit_code(self) -> int:
        """0 after Ctrl-C or no signal; otherwise 128 + signal, so that a scheduler requeues."""
        if self.received is None or self.received.name in _FROM_KEYBOARD:
            return 0
        return 128 + self.received


@contextmanager
def catch_signals() -> Iterator[StopRequest]:
    """Record signals instead of exiting, so that no signal can interrupt a save."""
    request = StopRequest()

    def record_signal(number: int, _frame: object) -> None:
        request.received = request.received or signal.Signals(number)

    previous = {number: signal.signal(number, record_signal) for number in _catchable_signals()}
    has_finished = threading.Event()
    try:
        with _console_handler(partial(on_console_event, request, has_finished)):
            try:
                yield request
            finally:
                has_finished.set()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _catchable_signals() -> Iterator[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():
        return  # Only the main thread gets signals.
    for number in signal.Signals:
        # Under nohup SIGHUP is ignored, and must stay so.
        is_ignored = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
        if number.name in _STOP_SIGNALS and not is_ignored:
            yield number


def on_console_event(request: StopRequest, has_finished: threading.Event, event: int) -> bool:
    """Request a stop and wait for the save, because Windows ends the process when this returns.

    Windows calls this on a thread of its own, and allows five seconds.
    """
    if event not in _CLOSING_EVENTS:
        return False  # Python turns Ctrl-C and Ctrl-Break into signals.
    request.received = request.received or signal.SIGTERM
    return has_finished.wait()


@contextmanager
def _console_handler(handle: Callable[[int], bool]) -> Iterator[None]:
    if sys.platform == "win32":
        handler = ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_ulong)(handle)
        ctypes.windll.kernel32.SetConsoleCtrlHandler(handler, True)
        try:
            yield
        finally:
            ctypes.windll.kernel32.SetConsoleCtrlHandler(handler, False)
    else:
        yield
