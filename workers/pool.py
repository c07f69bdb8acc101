"""The workers that a run starts itself, as the run's own process sees them."""

import logging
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
from workers import host, quiet_ray
from workers.log_tail import log_tail
from workers.plan import PoolNews, PoolPlan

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
        self._log_file = log_file
        log_file.write_bytes(b"")
        self._start(plan)

    def check(self) -> None:
        """Look after the process. This is to be called now and then.

        Raises:
            CorralError: The workers have failed.
        """
        plan, code = self._plan, self._process.poll()
        if code is not None:
            self._listener.join()
        is_starting = self.node_address is None and (plan.ray_folder or plan.cluster)
        is_late = time.monotonic() - self._started_s > RAY_START_TIMEOUT_S
        if is_starting and (is_late or code is not None):
            self._do_without_ray("failed" if code else f"took over {RAY_START_TIMEOUT_S:g} s")
        elif code:
            raise CorralError(
                self._error
                or f"The workers stopped with exit code {code}.{log_tail(self._log_file)}"
            )

    def close(self) -> None:
        """End whatever still runs, and remove Ray's files."""
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.close()
        try:
            self._process.wait(_EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            with suppress(psutil.Error):
                host.kill_descendants(psutil.Process(self._process.pid))
            self._process.kill()
            self._process.wait()
        host.remove_ray_folder(self._plan)

    def _start(self, plan: PoolPlan) -> None:
        self._plan, self._started_s = plan, time.monotonic()
        self._error: str | None = None
        environ = {**without_token(os.environ), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        if plan.ray_folder is not None:
            environ |= quiet_ray.environment(plan.ray_folder)
        with self._log_file.open("ab") as output:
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
                with suppress(
                    ValueError
                ):  # A site's start-up hook may print before we can stop it.
                    self._hear(PoolNews.from_json(line))

    def _hear(self, news: PoolNews) -> None:
        self.node_address = news.started_on or self.node_address
        self._error = news.error or self._error
        if notice := news.notice:
            log.log(notice.level, "%s", notice.text)

    def _do_without_ray(self, how: str) -> None:
        if cluster := self._plan.cluster:
            raise CorralError(
                f"Joining the Ray cluster at {cluster.address} {how}. corral train must run on one "
                "of its nodes; from elsewhere, use corral submit." + log_tail(self._log_file)
            )
        log.warning(
            "Starting Ray %s; see %s. Training with one worker instead.", how, self._log_file
        )
        self.close()
        self._listener.join()
        self._start(PoolPlan(work=self._plan.work))
