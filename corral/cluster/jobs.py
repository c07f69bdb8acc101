"""A wrapper of Ray's Jobs API, with errors that a user can act on."""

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
from urllib.parse import urlsplit

from corral.cluster import node_tasks
from corral.cluster.package import temporary_package
from trainer_service.core.errors import CorralError

if find_spec("aiohttp_cors") is None:
    raise CorralError(
        'A cluster needs more of Ray than is installed. Run: pip install "ray[default]"'
    )

import aiohttp
from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient
from ray.util.state import list_nodes
from ray.util.state.exception import RayStateApiException
from typing_extensions import override

log = logging.getLogger(__name__)

PLACEMENT_AMOUNT = 0.001
"""A tiny amount of a resource. Requesting it selects a node without using the resource up."""

_POLL_S = 0.25
_PENDING_WARNING_S = 10.0
_PENDING_WARNING_INTERVAL_S = 120.0
_API_ERRORS = (OSError, RuntimeError, ValueError, RayStateApiException, aiohttp.ClientError)
_MAX_NODES = 10_000
_REQUEST_TIMEOUT_S = 20.0
_UPLOAD_TIMEOUT_S = 600.0
_STOP_TIMEOUT_S = 10.0
_LOG_IDLE_TIMEOUT_S = 60.0  # A log stream that is idle this long may be dead, so it is reopened.
_MAX_OUTAGE_S = 30.0  # how long the dashboard may be unreachable while a job is followed


class Node(NamedTuple):
    """A live node of the cluster."""

    address: str
    resources: Mapping[str, float]


class NodeKey(NamedTuple):
    """A private key that stays in `key_file` on the node with the address `node`."""

    node: str
    key_file: str
    public_key: str


def node_of(job: JobDetails) -> str | None:
    """Return the address of a job's node, or None if the job has not got one."""
    return urlsplit(job.driver_agent_http_address or "").hostname


class _ClientWithTimeout(JobSubmissionClient):
    """Adds timeouts, since Ray's client waits for ever if the dashboard never responds."""

    @override
    def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
        timeout_s = _UPLOAD_TIMEOUT_S if options.get("data") else _REQUEST_TIMEOUT_S
        return super()._do_request(method, endpoint, timeout=timeout_s, **options)


class Cluster:
    """A connection to a Ray cluster's dashboard.

    Ray's token comes from `RAY_AUTH_TOKEN` or from Ray's token file, as for `ray job`. Every method
    raises `CorralError` if the cluster does not answer, or refuses the request.
    """

    def __init__(self, address: str) -> None:
        """Connect to a dashboard address such as `http://HOST:8265`."""
        self.address = address.strip().rstrip("/")
        if "://" not in self.address:
            self.address = f"http://{self.address}"
        if not self.address.startswith(("http://", "https://")):
            raise CorralError(f"{address!r} is not an address like http://HOST:8265.")
        for variable in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
            os.environ.pop(variable, None)  # In Ray, these override the given address.
        for module in ("dashboard_sdk", "job.sdk"):
            logging.getLogger(f"ray.dashboard.modules.{module}").setLevel(logging.WARNING)
        self._pending_reasons: dict[str, str] = {}  # by job id
        with self._translating_errors():
            self._client = _ClientWithTimeout(self.address)

    def nodes(self) -> list[Node]:
        """List the live nodes."""
        with self._translating_errors():
            alive = list_nodes(self.address, [("state", "=", "ALIVE")], _MAX_NODES)
        return [Node(node.node_ip, node.resources_total) for node in alive]

    def jobs(self) -> list[JobDetails]:
        """List all the jobs that the cluster has a record of, newest first."""
        with self._translating_errors():
            return sorted(self._client.list_jobs(), key=lambda job: -(job.start_time or 0))

    def job(self, job_id: str) -> JobDetails:
        with self._translating_errors():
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
            name: Becomes part of the id, so it may hold only letters, digits and dashes.
            module_and_arguments: The arguments of `python -m`.
            package: The zip file that becomes the job's working folder.
            resources: Custom resources that select the job's node. Without these or a GPU, the job
                runs on the head.
            runtime_env: Extra keys for Ray's runtime environment.
        """
        runtime_env = runtime_env or {}
        job_id = f"corral-{name}-{secrets.token_hex(4)}"
        self._pending_reasons[job_id] = _describe_wait(resources, gpus, runtime_env)
        with self._translating_errors():
            return self._client.submit_job(
                # With exec, stopping the job waits for Python to exit, not for a shell.
                entrypoint=shlex.join(["exec", "python", "-m", *module_and_arguments]),
                submission_id=job_id,
                runtime_env={"working_dir": str(package), **runtime_env},
                metadata=dict(metadata or {}),
                entrypoint_num_gpus=gpus or None,
                entrypoint_resources=dict(resources) or None,
            )

    def follow(self, job_id: str) -> Generator[str]:
        """Yield a job's log lines until the job ends. Warn if the job stays pending."""
        warn_at_s = time.monotonic() + _PENDING_WARNING_S
        job = self.job(job_id)
        while job.status == JobStatus.PENDING:
            if time.monotonic() > warn_at_s:
                log.warning("%s is waiting for %s.", job_id, self._pending_reasons[job_id])
                warn_at_s += _PENDING_WARNING_INTERVAL_S
            time.sleep(_POLL_S)
            job = self.job(job_id)
        if job.driver_agent_http_address is None:
            return  # The job failed before it had a log.
        partial_line = ""
        for chunk in self._follow_log(job_id):
            *lines, partial_line = (partial_line + chunk).split("\n")
            yield from lines
        if partial_line:
            yield partial_line

    def run_node_task(
        self, *arguments: str, node: str | None = None, runtime_env: Mapping[str, Any] | None = None
    ) -> Generator[Any]:
        """Run one of `node_tasks` as a job, yield its results, and delete the job.

        Args:
            *arguments: The task's name, then its arguments.
            node: The address of the node to run on. None means the head.

        Raises:
            CorralError: The task failed.
        """
        resources = {} if node is None else {f"node:{node}": PLACEMENT_AMOUNT}
        with self._node_task(arguments, resources, 0, runtime_env) as job_id:
            yield from self._read_results(job_id)

    @contextmanager
    def making_key(
        self, resources: Mapping[str, float], gpus: int, runtime_env: Mapping[str, Any]
    ) -> Iterator[NodeKey]:
        """Generate a private key on a node that Ray would give a job with these needs.

        The GPUs stay reserved inside the block, so that another submission goes to another node.
        """
        with self._node_task(["key"], resources, gpus, runtime_env) as job_id:
            (result,) = self._read_results(job_id)
            yield NodeKey(str(node_of(self.job(job_id))), **result)

    @contextmanager
    def _node_task(
        self,
        arguments: Sequence[str],
        resources: Mapping[str, float],
        gpus: int,
        runtime_env: Mapping[str, Any] | None,
    ) -> Iterator[str]:
        """Submit a node task and yield its job id. Stop and delete the job when the block ends."""
        with temporary_package() as package:
            job_id = self.submit(
                arguments[0],
                (node_tasks.__name__, *arguments),
                package.finish(),
                resources=resources,
                gpus=gpus,
                runtime_env=runtime_env,
            )
        try:
            yield job_id
        finally:
            self._remove(job_id)

    def _read_results(self, job_id: str) -> Iterator[Any]:
        with closing(self.follow(job_id)) as lines:
            for line in lines:
                if line.startswith(node_tasks.RESULT_PREFIX):
                    result = json.loads(line.removeprefix(node_tasks.RESULT_PREFIX))
                    if result is None:  # A task prints null after its last result.
                        return
                    yield result
        raise CorralError(
            "A short job failed on the cluster. On each node, `python` must be version 3.11 or "
            f"newer, and the one in which Ray is installed. {self.job(job_id).message}"
        )

    def _follow_log(self, job_id: str) -> Iterator[str]:
        """Yield a job's log as it grows, without repeating any text.

        Ray's stream may end before the job does. A new stream starts at the top of the log, so the
        characters that were already yielded are skipped.
        """
        chars_yielded = 0
        last_response_s = time.monotonic()
        while True:
            with suppress(OSError, RuntimeError, aiohttp.ClientError), asyncio.Runner() as runner:
                chunks = self._client.tail_job_logs(job_id)
                chars_read = 0
                while (chunk := runner.run(_next_chunk(chunks))) is not None:
                    if unseen := chunk[chars_yielded - chars_read :]:
                        yield unseen
                    chars_read += len(chunk)
                    last_response_s = time.monotonic()
                    chars_yielded = max(chars_yielded, chars_read)
            try:
                if self.job(job_id).status.is_terminal():
                    break
                last_response_s = time.monotonic()
            except CorralError as error:
                if time.monotonic() - last_response_s > _MAX_OUTAGE_S:
                    raise CorralError(f"{error} The job {job_id} may still be running.") from None
            time.sleep(_POLL_S)
        with suppress(OSError, RuntimeError):  # The job's node may be gone.
            yield self._client.get_job_logs(job_id)[chars_yielded:]

    def _remove(self, job_id: str) -> None:
        deadline_s = time.monotonic() + _STOP_TIMEOUT_S
        with suppress(CorralError), self._translating_errors():
            self._client.stop_job(job_id)
            while not self.job(job_id).status.is_terminal() and time.monotonic() < deadline_s:
                time.sleep(_POLL_S)
            self._client.delete_job(job_id)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except _API_ERRORS as error:
            raise CorralError(
                f"The Ray cluster at {self.address} cannot be used: {error}"
            ) from None


def _describe_wait(
    resources: Mapping[str, float], gpus: int, runtime_env: Mapping[str, Any]
) -> str:
    """Say what a job with these needs may be waiting for."""
    reasons = [f"a node with {resource}" for resource in resources]
    if gpus:
        reasons.append("a free GPU" if gpus == 1 else f"{gpus} free GPUs")
    if "pip" in runtime_env:
        reasons.append("pip to install its packages")
    return ", or for ".join(reasons) or "Ray to start it"


async def _next_chunk(chunks: Any) -> str | None:
    return await asyncio.wait_for(anext(chunks, None), _LOG_IDLE_TIMEOUT_S)
