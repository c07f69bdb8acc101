"""A thread for output that may stall: a terminal, a log file or a plugin's stats writer."""

import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import ParamSpec

_P = ParamSpec("_P")
_CAPACITY = 1000  # calls


class OutputThread:
    """Runs posted calls in order. As a daemon, it cannot keep the process alive by stalling."""

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()  # None means stop.
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        return self._calls.empty()

    @property
    def is_full(self) -> bool:
        """Whether callers should drop the output that they can do without."""
        return self._calls.qsize() >= _CAPACITY

    def post(self, call: Callable[_P, object], *args: _P.args, **kwargs: _P.kwargs) -> None:
        """Queue a call, which must not raise, and return at once."""
        self._calls.put(partial(call, *args, **kwargs))

    def close(self, timeout_s: float) -> bool:
        """Wait for the queued calls, and return whether all have run. This may be repeated."""
        self._calls.put(None)
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def _run(self) -> None:
        while (call := self._calls.get()) is not None:
            call()
