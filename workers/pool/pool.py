"""The workers that a run starts itself, as the run's own process sees them."""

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
from workers.envs.killing import kill_descendants, kill_session
from workers.envs.log_file import LogFile
from workers.envs.restarts import Backoff
from workers.envs.silence import SilenceTimer
from workers.plan import STUCK_AT_START, PoolPlan, PoolStatus
from workers.pool import host, quiet_ray

log = logging.getLogger(__name__)

RAY_START_TIMEOUT_S = 60.0
_EXIT_TIMEOUT_S = 10.0


class Pool:
    """Runs Ray's driver and any local workers under a process of their own.

    That lets Ray start while the learner imports torch, and keeps Ray's signal handlers, forks,
    environment variables and chatter away from the learner and the terminal.

    Attributes:
        node_address: This machine's as Ray knows it, once Ray has started.
    """

    def __init__(self, plan: PoolPlan, log_file: Path) -> None:
        """Start the process, without waiting for it.

        Args:
            plan: Its `ray_folder` is removed at the end.
            log_file: Takes whatever Ray and the workers print.
        """
        self.node_address: str | None = None
        self._log, self._backoff = LogFile(log_file), Backoff()
        self._log.put_aside()
        self._has_stepped, self._restart_s = False, math.inf
        self._start(plan)

    def check(self) -> None:
        """Look after the process, and replace it if need be. Call this several times a second.

        Raises:
            CorralError: The workers have failed.
        """
        self._log.trim()
        if self._restart_s < math.inf:
            if time.monotonic() >= self._restart_s:
                self._start_again()
            return
        plan, code, silent_s = self._plan, self._process.poll(), self._silence.seconds()
        if code is not None:
            self._listener.join(_EXIT_TIMEOUT_S)
        is_starting = not self._is_up and (plan.ray_folder or plan.cluster)
        patience_s = RAY_START_TIMEOUT_S if is_starting else plan.work.patience_s
        is_stuck = code is None and silent_s > patience_s
        if self._error is not None:
            raise CorralError(self._error)
        if self._has_stepped and (code or is_stuck):
            self._replace(f"exited with code {code}" if code else "has stopped answering")
        elif is_starting and (is_stuck or code is not None):
            self._do_without_ray("failed" if code else f"took over {RAY_START_TIMEOUT_S:g} s")
        elif is_stuck:
            raise CorralError(STUCK_AT_START)
        elif code:
            raise CorralError(f"The workers stopped with exit code {code}.{self._log.quote()}")

    def close(self, patience_s: float = _EXIT_TIMEOUT_S) -> None:
        """End whatever still runs, and remove Ray's files.

        Args:
            patience_s: How long the process may take to do that itself.
        """
        assert self._process.stdin is not None
        if self._process.stdin.closed:
            return
        with suppress(OSError):
            self._process.stdin.close()
        try:
            self._process.wait(patience_s)
        except subprocess.TimeoutExpired:
            with suppress(psutil.Error):
                kill_descendants(psutil.Process(self._process.pid))
            self._process.kill()
            self._process.wait()
        # Each watchdog has a session of its own, and then kills its player.
        kill_session(self._process.pid)
        host.remove_ray_folder(self._plan)

    def _replace(self, what: str) -> None:
        log.warning("The workers' process %s. It will be replaced.%s", what, self._log.quote())
        self.close(patience_s=0.0)
        now_s = time.monotonic()
        self._restart_s = now_s + self._backoff.pause_after(max(0.0, now_s - self._first_step_s))

    def _start_again(self) -> None:
        plan, self._restart_s = self._plan, math.inf
        work = plan.work.model_copy(update={"has_stepped": True})
        folder = plan.ray_folder and quiet_ray.make_folder()
        self._start(plan.model_copy(update={"work": work, "ray_folder": folder}))

    def _start(self, plan: PoolPlan) -> None:
        self._plan, self._silence = plan, SilenceTimer()
        self._is_up, self._first_step_s = False, math.inf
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
                # Ctrl-C must reach only the learner, which saves and then dismisses the workers.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        assert self._process.stdin is not None
        self._process.stdin.write(plan.to_json().encode() + b"\n")
        self._process.stdin.flush()
        self._listener = threading.Thread(target=self._listen, name="pool", daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                # A site's start-up hook may print before we can stop it.
                with suppress(ValueError):
                    self._hear(PoolStatus.from_json(line))

    def _hear(self, news: PoolStatus) -> None:
        self.node_address = news.started_on or self.node_address
        self._error, self._is_up = news.error or self._error, True
        self._silence.reset()
        if news.has_stepped:
            self._has_stepped, self._first_step_s = True, min(self._first_step_s, time.monotonic())
        if notice := news.notice:
            log.log(notice.level, "%s", notice.text)

    def _do_without_ray(self, how: str) -> None:
        if cluster := self._plan.cluster:
            raise CorralError(
                f"Joining the Ray cluster at {cluster.address} {how}. corral train must run on one "
                "of its nodes; from elsewhere, use corral submit." + self._log.quote()
            )
        log.warning(
            "Starting Ray %s; see %s. Training with one worker instead.", how, self._log.path
        )
        self.close()
        self._listener.join()
        self._start(PoolPlan(work=self._plan.work))
