"""The workers of a run on this machine, as the run's own process sees them."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from trainer_service.core.errors import CorralError
from workers import host, quiet_ray
from workers.log_tail import log_tail
from workers.plan import PoolPlan, WorkerPlan

_EXIT_TIMEOUT_S = 10.0


class LocalPool:
    """Runs Ray and the workers under a process of their own.

    That lets Ray start while the learner imports torch, and keeps Ray's signal handlers, forks,
    environment variables and chatter away from the learner and the terminal.
    """

    def __init__(self, workers: Sequence[WorkerPlan], log: Path, *, use_ray: bool) -> None:
        """Start the process, without waiting for it.

        Args:
            workers: Their jobs; only one without Ray.
            log: Takes whatever Ray and the workers print.
            use_ray: Whether they are Ray actors.
        """
        self._log = log
        ray_folder = quiet_ray.make_folder() if use_ray else None
        self._plan = PoolPlan(workers=tuple(workers), ray_folder=ray_folder)
        environ = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        if ray_folder is not None:
            environ |= quiet_ray.environment(ray_folder)
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", host.__name__],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=environ,
                # Ctrl-C must reach only the learner, which saves and then dismisses the workers.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        assert self._process.stdin is not None
        self._process.stdin.write(self._plan.to_json().encode() + b"\n")
        self._process.stdin.flush()

    def failure(self) -> CorralError | None:
        """Say how the workers ended, if they have."""
        if (code := self._process.poll()) is None:
            return None
        return CorralError(f"The workers stopped with exit code {code}.{log_tail(self._log)}")

    def close(self) -> None:
        """End whatever still runs, and remove Ray's files."""
        try:
            self._process.communicate(timeout=_EXIT_TIMEOUT_S)  # This closes its input.
        except subprocess.TimeoutExpired:
            with suppress(psutil.Error):
                host.kill_descendants(psutil.Process(self._process.pid))
            self._process.kill()
            self._process.wait()
        host.remove_ray_folder(self._plan)
