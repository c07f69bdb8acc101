"""Supervising other processes: restart limits and delays, hang detection, and killing."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil

from trainer_service.config.run import EnvSettings

OWN_SESSION: dict[str, Any] = {
    "start_new_session": True,
    "creationflags": getattr(subprocess, "CREATE_NO_WINDOW", 0),  # a hidden console of its own
}
"""`Popen` options that keep Ctrl-C, Ctrl-Break and the closing of the terminal from a child."""

_EXIT_MEANINGS = {
    # As in a POSIX shell, where death by signal n is 128 + n.
    126: "this machine cannot execute it",
    127: "a library or a program that it needs is missing",
    128 + 6: "it aborted",
    128 + 9: "it was killed, perhaps for lack of memory",
    128 + 11: "a segmentation fault",
    # Windows' NTSTATUS values.
    0x40000015: "it aborted",
    0xC0000005: "a segmentation fault",
    0xC0000017: "it was killed, perhaps for lack of memory",
    0xC000007B: "this machine cannot execute it",
    0xC00000FD: "a stack overflow",
    0xC0000135: "a library or a program that it needs is missing",
    0xC0000139: "a library or a program that it needs is missing",
    0xC0000409: "it aborted",
}
_FIRST_NTSTATUS = 0x40000000
_MAX_POLL_GAP_S = 2.0
_KILL_TIMEOUT_S = 3.0
_NO_LIMIT = (None, -1)
_MLAGENTS_RATE = 1
_MLAGENTS_PERIOD_S = 60.0
_INITIAL_DELAY_S = 0.5
_MAX_DELAY_S = 30.0
_STABLE_UPTIME_S = 10.0


def describe_exit(code: int) -> str:
    """Say how a process ended, in words that follow its name."""
    number = f"0x{code:08X}" if code >= _FIRST_NTSTATUS else str(code)
    if code in _EXIT_MEANINGS:
        return f"exited with code {number} ({_EXIT_MEANINGS[code]})"
    return f"exited with code {number}"


class Backoff:
    """Doubles the delay before a restart for as long as each start fails soon after it begins."""

    def __init__(self) -> None:
        self._next_s = 0.0

    def next_delay_s(self, uptime_s: float) -> float:
        """Return how long to wait before the next start.

        Args:
            uptime_s: The time from the last start's first step to its failure, or 0 with no step.
        """
        delay_s = 0.0 if uptime_s >= _STABLE_UPTIME_S else self._next_s
        self._next_s = min(max(2 * delay_s, _INITIAL_DELAY_S), _MAX_DELAY_S)
        return delay_s


class RestartBudget:
    """Applies ML-Agents' lifetime and rate limits on restarts to one player, if they are set.

    Setting only one half of the rate limit implies ML-Agents' default for the other half.

    Attributes:
        times_s: The restarts that still count, by `time.time`, so that they can outlive a worker.
    """

    def __init__(self, env: EnvSettings, times_s: Sequence[float] = ()) -> None:
        self._lifetime = env.max_lifetime_restarts
        self._rate = env.restarts_rate_limit_n
        if self._rate is None and env.restarts_rate_limit_period_s is not None:
            self._rate = _MLAGENTS_RATE
        self._period_s = env.restarts_rate_limit_period_s or _MLAGENTS_PERIOD_S
        self.times_s = tuple(times_s)

    def try_consume(self, now_s: float) -> str | None:
        """Count a restart, or describe the limit that forbids it."""
        recent_s = tuple(then_s for then_s in self.times_s if now_s - then_s < self._period_s)
        if _is_reached(self._lifetime, len(self.times_s)):
            return f"--max-lifetime-restarts allows {self._lifetime}"
        if _is_reached(self._rate, len(recent_s)):
            return f"--restarts-rate-limit-n allows {self._rate} in {self._period_s:g} s"
        if self._lifetime in _NO_LIMIT:  # Only the rate limit looks back, so older times can go.
            self.times_s = recent_s
        self.times_s += (now_s,)
        return None


def _is_reached(limit: int | None, count: int) -> bool:
    return limit is not None and limit not in _NO_LIMIT and count >= limit


class SilenceTimer:
    """Measures how long another process has been silent.

    A long gap between polls counts for little, so that suspending this process does not make the
    other process look hung.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._seconds = 0.0
        self._polled_s = time.monotonic()

    def seconds(self) -> float:
        """Return the time since the last reset. Poll this at least once a second."""
        then_s = self._polled_s
        self._polled_s = time.monotonic()
        self._seconds += min(self._polled_s - then_s, _MAX_POLL_GAP_S)
        return self._seconds


def kill_descendants(process: psutil.Process) -> None:
    """Kill a process's descendants and wait for them. The process itself keeps running."""
    descendants = process.children(recursive=True)
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()
    psutil.wait_procs(descendants, _KILL_TIMEOUT_S)


def kill_session(leader: int) -> None:
    """Kill the orphans of a session leader that has just died. On Windows a job object does that.

    The process `leader` must have been started in a new session.
    """
    if sys.platform != "win32":
        for pid in psutil.pids():
            with suppress(OSError):
                if os.getsid(pid) == leader:
                    os.kill(pid, signal.SIGKILL)
