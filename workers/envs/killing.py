"""Killing what a process of ours has started, when it can no longer do that itself."""

import os
import signal
import sys
from contextlib import suppress

import psutil

_DEATH_TIMEOUT_S = 3.0


def kill_descendants(process: psutil.Process) -> None:
    """Kill all that a process has started, and wait until it is gone.

    Args:
        process: It is left running.
    """
    descendants = process.children(recursive=True)
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()
    psutil.wait_procs(descendants, _DEATH_TIMEOUT_S)


def kill_session(leader: int) -> None:
    """Kill the orphans of a process that has just died. On Windows they cannot be found.

    Args:
        leader: Its id. It must have been started in a new session.
    """
    if sys.platform != "win32":
        for pid in psutil.pids():
            with suppress(OSError):
                if os.getsid(pid) == leader:
                    os.kill(pid, signal.SIGKILL)
