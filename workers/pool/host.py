"""The process that hosts a run's own workers, or drives Ray for them. `Pool` starts it.

The process reads a `PoolPlan` from the first line of standard input, and writes lines of
`PoolStatus` to standard output. When standard input closes, the process kills its descendants and
exits, so nothing is left even if the learner is killed outright.

Threads: the main thread runs the worker or Ray's driver, and `_watch_parent` waits for standard
input to close. Either posts an exit code to `_shut_down`, the only thread that cleans up and exits.
"""

import ctypes
import os
import shutil
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import NoReturn

import psutil

from trainer_service.core.errors import CorralError
from workers.envs.supervision import kill_descendants
from workers.envs.unity.watchdog import bind_descendants
from workers.plan import PoolPlan, PoolStatus


def remove_ray_folder(plan: PoolPlan) -> None:
    """Delete an embedded Ray's sockets and logs."""
    if plan.ray_folder is not None:
        shutil.rmtree(plan.ray_folder, ignore_errors=True)


def _shut_down(plan: PoolPlan, exit_codes: SimpleQueue[int]) -> NoReturn:
    """Wait for an exit code, then kill every descendant and exit.

    Ray holds nothing of value, and its own shutdown takes seconds.
    """
    code = exit_codes.get()
    # Remove the folder before the kill too, since Ray's driver may exit when its node dies.
    remove_ray_folder(plan)
    kill_descendants(psutil.Process())
    remove_ray_folder(plan)
    if sys.platform == "win32":  # There `os._exit` unloads Ray's library under its threads.
        ctypes.windll.kernel32.TerminateProcess(ctypes.c_void_p(-1), code)  # -1 is this process.
    os._exit(code)


def _watch_parent(parent_pipe: int, exit_codes: SimpleQueue[int]) -> None:
    os.read(parent_pipe, 1)
    exit_codes.put(0)


def _run(plan: PoolPlan, send_status: Callable[[PoolStatus], None]) -> None:
    """Run the workers. Imports are deferred to where they are needed, to shorten the start."""
    if not plan.uses_ray:
        from workers.worker import Worker

        worker = Worker(plan.work.split(1)[0])
        for history in worker.heartbeats():
            send_status(PoolStatus(history=history))
        if worker.farewell.error:
            raise CorralError(worker.farewell.error)
        return

    from workers.pool.ray_pool import run_on_ray

    if plan.ray_folder is not None:
        os.chdir(plan.ray_folder)  # Ray puts the working folder on its actors' import path.
    run_on_ray(plan, send_status)


def _main() -> None:
    bind_descendants()
    plan = PoolPlan.from_json(sys.stdin.buffer.readline())
    # On Windows, a blocked read of standard input would hang every child that inherits it.
    parent_pipe = os.dup(sys.stdin.fileno())
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    exit_codes: SimpleQueue[int] = SimpleQueue()
    shutdown = threading.Thread(target=_shut_down, args=[plan, exit_codes], daemon=True)
    shutdown.start()
    threading.Thread(target=_watch_parent, args=[parent_pipe, exit_codes], daemon=True).start()
    status_pipe = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def send_status(status: PoolStatus) -> None:
        with suppress(OSError):  # The run has died, which `_watch_parent` will notice.
            status_pipe.write(status.to_json() + "\n")

    code = 1
    try:
        _run(plan, send_status)
        code = 0
    except CorralError as error:
        send_status(PoolStatus(error=str(error)))
    except BaseException:  # This includes an environment that calls `sys.exit`.
        traceback.print_exc()
    exit_codes.put(code)
    shutdown.join()


if __name__ == "__main__":
    _main()
