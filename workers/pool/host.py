"""The process that hosts a run's own workers, or drives Ray for them. `Pool` starts it.

It reads a `PoolPlan` from the first line of its standard input, and takes everything down with it
when that input closes, so nothing is left even if the learner is killed outright. Its standard
output carries lines of `PoolStatus`.
"""

import os
import shutil
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import psutil

from trainer_service.core.errors import CorralError
from workers.envs.killing import kill_descendants
from workers.plan import PoolPlan, PoolStatus

_exiting = threading.Lock()


def remove_ray_folder(plan: PoolPlan) -> None:
    """Delete Ray's sockets and logs.

    Args:
        plan: Names their folder, if there is one.
    """
    if plan.ray_folder is not None:
        shutil.rmtree(plan.ray_folder, ignore_errors=True)


def _exit(plan: PoolPlan, code: int) -> NoReturn:
    """Leave at once. Ray holds nothing of value, and takes seconds to shut down politely."""
    with _exiting:
        # First as well as last, since Ray's driver may exit when it sees its node die.
        remove_ray_folder(plan)
        kill_descendants(psutil.Process())
        remove_ray_folder(plan)
        os._exit(code)


def _exit_when_abandoned(plan: PoolPlan, lifeline: int) -> None:
    os.read(lifeline, 1)
    _exit(plan, 0)


def _run(plan: PoolPlan, tell: Callable[[PoolStatus], None]) -> None:
    """Import only what the plan needs, since the run is waiting."""
    if plan.ray_folder is None and plan.cluster is None:
        from workers.worker import Worker

        worker = Worker(plan.work.split(1)[0])
        for has_stepped in worker.heartbeats():
            tell(PoolStatus(has_stepped=has_stepped))
        if worker.farewell.error:
            raise CorralError(worker.farewell.error)
        return

    from workers.pool.ray_pool import run_on_ray

    if plan.ray_folder is not None:
        os.chdir(plan.ray_folder)  # Ray puts the working folder on its actors' import path.
    run_on_ray(plan, tell)


def _main() -> None:
    plan = PoolPlan.from_json(sys.stdin.buffer.readline())
    # On Windows, a blocked read of standard input would hang every child that inherits it.
    lifeline = os.dup(sys.stdin.fileno())
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    threading.Thread(target=_exit_when_abandoned, args=[plan, lifeline], daemon=True).start()
    news = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def tell(item: PoolStatus) -> None:
        with suppress(OSError):  # The run has died, and the lifeline will say so.
            news.write(item.to_json() + "\n")

    try:
        _run(plan, tell)
    except CorralError as error:
        tell(PoolStatus(error=str(error)))
        _exit(plan, 1)
    except BaseException:  # Also an environment that calls `sys.exit`.
        traceback.print_exc()
        _exit(plan, 1)
    _exit(plan, 0)


if __name__ == "__main__":
    _main()
