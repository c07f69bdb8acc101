"""Starting and supervising the host process (`host.py`), from the run's own process."""

import logging
import math
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from trainer_service.core.errors import CorralError
from trainer_service.transport.tokens import without_token
from workers.envs.log_file import LogFile
from workers.envs.supervision import (
    OWN_SESSION,
    Backoff,
    SilenceTimer,
    describe_exit,
    kill_descendants,
    kill_session,
)
from workers.plan import STARTUP_HANG_MESSAGE, PoolPlan, PoolStatus
from workers.pool import host, quiet_ray

log = logging.getLogger(__name__)

RAY_START_TIMEOUT_S = 60.0
_EXIT_TIMEOUT_S = 10.0


class Pool:
    """Runs Ray's driver and any local workers under a separate host process.

    A separate process lets Ray start while the learner imports torch, and keeps Ray's signal
    handlers, forks, environment variables and output away from the learner and the terminal.

    One reader thread per host process records each `PoolStatus` in plain attributes. The thread
    that calls `check` and `close` reads those attributes, and owns the process.

    Attributes:
        node_address: This machine's address as Ray knows it, once Ray has started.
    """

    def __init__(self, plan: PoolPlan, log_file: Path) -> None:
        """Start the host process, without waiting for it.

        Args:
            plan: `close` removes the plan's `ray_folder`.
            log_file: Receives whatever Ray and the workers print.
        """
        self.node_address: str | None = None
        self._log = LogFile(log_file)
        self._backoff = Backoff()
        self._log.rotate()
        self._history = plan.work.history
        self._restart_s = math.inf
        self._start(plan)

    def check(self) -> None:
        """Replace the host process if it has died or hung. Call this several times a second.

        Raises:
            CorralError: The workers have failed.
        """
        self._log.trim()
        if self._restart_s < math.inf:
            if time.monotonic() >= self._restart_s:
                self._restart()
            return
        plan = self._plan
        code = self._process.poll()
        silent_s = self._silence.seconds()
        if code is not None:
            self._status_reader.join(_EXIT_TIMEOUT_S)
        is_starting = plan.uses_ray and not self._is_up
        timeout_s = RAY_START_TIMEOUT_S if is_starting else plan.work.heartbeat_timeout_s
        is_stuck = code is None and silent_s > timeout_s
        if self._error is not None:
            raise CorralError(self._error)
        if self._history.has_stepped and (code or is_stuck):
            self._schedule_restart(describe_exit(code) if code else "has stopped answering")
        elif is_starting and (is_stuck or code is not None):
            self._on_ray_failure("failed" if code else f"took over {RAY_START_TIMEOUT_S:g} s")
        elif is_stuck:
            raise CorralError(STARTUP_HANG_MESSAGE)
        elif code:
            raise CorralError(f"The workers' process {describe_exit(code)}.{self._log.quote()}")

    def close(self, timeout_s: float = _EXIT_TIMEOUT_S) -> None:
        """Stop the host process, killing it after `timeout_s`, and remove Ray's files."""
        assert self._process.stdin is not None
        if self._process.stdin.closed:
            return
        with suppress(OSError):
            self._process.stdin.close()
        try:
            self._process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            with suppress(psutil.Error):
                kill_descendants(psutil.Process(self._process.pid))
            self._process.kill()
            self._process.wait()
        # Watchdogs are in other sessions, so they survive this and then kill their players.
        kill_session(self._process.pid)
        self._status_reader.join(_EXIT_TIMEOUT_S)
        host.remove_ray_folder(self._plan)

    def _schedule_restart(self, reason: str) -> None:
        log.warning("The workers' process %s. It will be replaced.%s", reason, self._log.quote())
        self.close(timeout_s=0.0)
        now_s = time.monotonic()
        uptime_s = max(0.0, now_s - self._first_step_s)
        self._restart_s = now_s + self._backoff.next_delay_s(uptime_s)

    def _restart(self) -> None:
        plan = self._plan
        self._restart_s = math.inf
        work = plan.work.model_copy(update={"history": self._history})
        folder = None if plan.ray_folder is None else quiet_ray.make_folder()
        self._start(plan.model_copy(update={"work": work, "ray_folder": folder}))

    def _start(self, plan: PoolPlan) -> None:
        self._plan = plan
        self._silence = SilenceTimer()
        self._is_up = False
        self._first_step_s = math.inf
        self._error: str | None = None
        environ = {**without_token(os.environ), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        if plan.ray_folder is not None:
            environ |= quiet_ray.environment(plan.ray_folder)
        with self._log.path.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", host.__name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=environ,
                # Ctrl-C must reach only the learner, which saves and then stops the workers.
                **OWN_SESSION,
            )
        assert self._process.stdin is not None
        self._process.stdin.write(plan.to_json().encode() + b"\n")
        self._process.stdin.flush()
        self._status_reader = threading.Thread(target=self._read_status, name="pool", daemon=True)
        self._status_reader.start()

    def _read_status(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                # A Python start-up hook may print before the host redirects its output.
                with suppress(ValueError):
                    self._handle_status(PoolStatus.from_json(line))

    def _handle_status(self, status: PoolStatus) -> None:
        self.node_address = status.started_on or self.node_address
        self._error = status.error or self._error
        self._is_up = True
        self._silence.reset()
        self._history = self._history.merged_with(status.history)
        if status.history.has_stepped:
            self._first_step_s = min(self._first_step_s, time.monotonic())
        if status.notice is not None:
            log.log(status.notice.level, "%s", status.notice.text)

    def _on_ray_failure(self, reason: str) -> None:
        if cluster := self._plan.cluster:
            raise CorralError(
                f"Joining the Ray cluster at {cluster.address} {reason}. corral train must run on "
                "one of its nodes; from elsewhere, use corral submit." + self._log.quote()
            )
        log.warning(
            "Starting Ray %s; see %s. Training with one worker instead.", reason, self._log.path
        )
        self.close()
        self._start(PoolPlan(work=self._plan.work))
