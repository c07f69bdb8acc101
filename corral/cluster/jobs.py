"""A cluster's Jobs API, with errors that a user can act on."""

import asyncio
import json
import logging
import os
import secrets
import shlex
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from corral.cluster import node_tasks
from corral.cluster.package import new_package
from trainer_service.core.errors import CorralError

if find_spec("aiohttp_cors") is None:
    raise CorralError("This needs the rest of Ray. Run: pip install 'ray[default]'")

import aiohttp
from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient
from ray.util.state import list_nodes
from ray.util.state.exception import RayStateApiException
from typing_extensions import override

log = logging.getLogger(__name__)

A_SLIVER = 0.001
"""So much of a resource is asked for to choose a node, not to use it."""

_POLL_S = 0.25
_PENDING_PATIENCE_S = 10.0
_REMIND_EVERY_S = 120.0
_MAX_NODES = 10_000
_REQUEST_TIMEOUT_S, _UPLOAD_TIMEOUT_S = 20.0, 600.0
_LOG_SILENCE_S = 60.0  # A log's stream that is silent for this long may be dead, so it is reopened.
_OUTAGE_S = 30.0  # how long a dashboard may be away while a job is followed


class Node(NamedTuple):
    """A live node."""

    address: str
    resources: Mapping[str, float]


class _ClientWithDeadline(JobSubmissionClient):
    """Ray's own client waits for ever for a dashboard that takes a request and says nothing."""

    @override
    def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
        timeout_s = _UPLOAD_TIMEOUT_S if options.get("data") else _REQUEST_TIMEOUT_S
        return super()._do_request(method, endpoint, timeout=timeout_s, **options)


class Cluster:
    """Ray's token is taken from `RAY_AUTH_TOKEN` or from Ray's own file, as `ray job` does."""

    def __init__(self, address: str) -> None:
        """Connect.

        Args:
            address: Of its dashboard, such as `http://HOST:8265`.

        Raises:
            CorralError: No cluster answers, or it refuses.
        """
        self.address = address.strip().rstrip("/")
        if "://" not in self.address:
            self.address = f"http://{self.address}"
        if not self.address.startswith(("http://", "https://")):
            raise CorralError(f"{address!r} is not an address like http://HOST:8265.")
        for variable in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
            os.environ.pop(variable, None)  # Ray would prefer these to the flag.
        for chatty in ("dashboard_sdk", "job.sdk"):
            logging.getLogger(f"ray.dashboard.modules.{chatty}").setLevel(logging.WARNING)
        self._needs: dict[str, str] = {}  # what each job may be kept waiting for
        with self._explaining():
            self._client = _ClientWithDeadline(self.address)

    def nodes(self) -> list[Node]:
        """List the live nodes."""
        with self._explaining():
            alive = list_nodes(self.address, [("state", "=", "ALIVE")], _MAX_NODES)
        return [Node(node.node_ip, node.resources_total) for node in alive]

    def jobs(self) -> list[JobDetails]:
        """List all that it remembers, newest first."""
        with self._explaining():
            return sorted(self._client.list_jobs(), key=lambda job: -(job.start_time or 0))

    def job(self, job_id: str) -> JobDetails:
        """Say how a job stands.

        Args:
            job_id: From `submit`.
        """
        with self._explaining():
            return self._client.get_job_info(job_id)

    def submit(
        self,
        name: str,
        module_and_arguments: Sequence[str],
        package: Path,
        *,
        resources: Mapping[str, float],
        gpus: int = 0,
        runtime_env: Mapping[str, Any] | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> str:
        """Start a job, and return its id.

        Args:
            name: Part of the id: only letters, digits and dashes.
            module_and_arguments: For `python -m`.
            package: Its working folder.
            resources: Custom ones, which choose its node. With none and no GPU, that is the head.
            gpus: To reserve for it.
            runtime_env: More of Ray's runtime environment.
            metadata: To find it by.
        """
        needs = [f"a node with {name}" for name in resources] + ["a free GPU"] * gpus
        needs += ["pip to install its packages"] if "pip" in (runtime_env or {}) else []
        job_id = f"corral-{name}-{secrets.token_hex(4)}"
        self._needs[job_id] = ", or for ".join(needs) or "Ray to start it"
        with self._explaining():
            return self._client.submit_job(
                # With exec, Ray waits for our own exit when it stops the job, not a shell's.
                entrypoint=shlex.join(["exec", "python", "-m", *module_and_arguments]),
                submission_id=job_id,
                runtime_env={"working_dir": str(package), **(runtime_env or {})},
                metadata=dict(metadata or {}),
                entrypoint_num_gpus=gpus or None,
                entrypoint_resources=dict(resources) or None,
            )

    def follow(self, job_id: str) -> Generator[str]:
        """Yield the lines of a job's log until the job ends, and say so if it is slow to start.

        Args:
            job_id: From `submit`.
        """
        remind_s = time.monotonic() + _PENDING_PATIENCE_S
        while (job := self.job(job_id)).status == JobStatus.PENDING:
            if time.monotonic() > remind_s:
                log.warning("%s is waiting for %s.", job_id, self._needs[job_id])
                remind_s += _REMIND_EVERY_S
            time.sleep(_POLL_S)
        if job.driver_agent_http_address is None:
            return  # It failed before it had a log.
        rest = ""
        for chunk in self._follow_log(job_id):
            *lines, rest = (rest + chunk).split("\n")
            yield from lines

    def run_errand(
        self, *arguments: str, node: str | None = None, runtime_env: Mapping[str, Any] | None = None
    ) -> Generator[Any]:
        """Yield the answers of one of `errands`, and leave no job behind.

        Args:
            *arguments: Its name and its own.
            node: The address of the one to run it, instead of the head.
            runtime_env: As for `submit`.

        Raises:
            CorralError: It failed.
        """
        resources = {} if node is None else {f"node:{node}": A_SLIVER}
        with new_package() as package:
            words = (node_tasks.__name__, *arguments)
            job_id = self.submit(
                arguments[0], words, package.finish(), resources=resources, runtime_env=runtime_env
            )
        try:
            with closing(self.follow(job_id)) as lines:
                for line in lines:
                    if line.startswith(node_tasks.MARK):
                        if (answer := json.loads(line.removeprefix(node_tasks.MARK))) is None:
                            return
                        yield answer
            raise CorralError(
                "A short job failed on the cluster, where `python` must be Ray's own, and 3.11 "
                f"or newer. {self.job(job_id).message}"
            )
        finally:
            self._remove(job_id)

    def _follow_log(self, job_id: str) -> Iterator[str]:
        """Yield each piece of a log once. Its stream may end early, and restarts from the top."""
        shown, answered_s = 0, time.monotonic()
        while True:
            with suppress(OSError, RuntimeError, aiohttp.ClientError), asyncio.Runner() as runner:
                chunks, read = self._client.tail_job_logs(job_id), 0
                while (chunk := runner.run(_next(chunks))) is not None:
                    if new := chunk[shown - read :]:
                        yield new
                    read, answered_s = read + len(chunk), time.monotonic()
                    shown = max(shown, read)
            try:
                if self.job(job_id).status.is_terminal():
                    break
                answered_s = time.monotonic()
            except CorralError as error:
                if time.monotonic() - answered_s > _OUTAGE_S:
                    raise CorralError(f"{error} The job {job_id} may still be running.") from None
            time.sleep(_POLL_S)
        with suppress(OSError, RuntimeError):  # The job's node may be gone.
            yield self._client.get_job_logs(job_id)[shown:]

    def _remove(self, job_id: str) -> None:
        deadline_s = time.monotonic() + _PENDING_PATIENCE_S
        with suppress(CorralError), self._explaining():
            self._client.stop_job(job_id)
            while not self.job(job_id).status.is_terminal() and time.monotonic() < deadline_s:
                time.sleep(_POLL_S)
            self._client.delete_job(job_id)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (
            OSError,
            RuntimeError,
            ValueError,
            RayStateApiException,
            aiohttp.ClientError,
        ) as error:
            raise CorralError(
                f"The Ray cluster at {self.address} cannot be used: {error}"
            ) from None


async def _next(chunks: Any) -> str | None:
    return await asyncio.wait_for(anext(chunks, None), _LOG_SILENCE_S)
