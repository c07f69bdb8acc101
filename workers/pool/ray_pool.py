"""Running workers as Ray actors. Ray places the actors and carries no training data."""

import asyncio
import json
import math
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import (
    ActorUnschedulableError,
    RayActorError,
    RayError,
    RayTaskError,
    RuntimeEnvSetupError,
)
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import Notice
from workers.envs.supervision import Backoff, SilenceTimer
from workers.plan import STARTUP_HANG_MESSAGE, PlayerHistory, PoolPlan, PoolStatus, WorkerPlan
from workers.pool import placement
from workers.pool.ray_actor import RolloutActor, kill_process

_OBJECT_STORE_BYTES = 80 << 20  # Ray's minimum. The default is a third of the memory.
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # how a job tells its driver of its runtime environment
_MAX_STARTUP_RESTARTS = 3  # on an embedded Ray, before any player has stepped
_STARTUP_GRACE_S = 120.0  # for an actor's imports, added to the first heartbeat's timeout
# Any other error means that the actor died, for example by Ray's memory monitor, and is retried.
_FATAL_ERRORS = (ActorUnschedulableError, RayTaskError, RuntimeEnvSetupError)
_PLACEMENT_WARNING_S = 10.0


def run_on_ray(plan: PoolPlan, send_status: Callable[[PoolStatus], None]) -> None:
    """Start or join Ray, and keep the actors alive until the learner stops the workers.

    For a plan with a `ray_folder`, this process must have been started with
    `quiet_ray.environment`.

    Raises:
        CorralError: The workers have failed.
    """
    if plan.cluster is None:
        assert plan.ray_folder is not None
        ray.init(
            address="local",  # The default would join whichever cluster was last started here.
            include_dashboard=False,
            num_cpus=plan.workers,
            num_gpus=0,
            object_store_memory=_OBJECT_STORE_BYTES,
            _temp_dir=str(plan.ray_folder / "ray"),  # Open to all, but in a private parent.
        )
    else:
        if plan.cluster.is_shipped:
            _share_job_folder_as_module()
        ray.init(address=plan.cluster.address)
    node = ray.util.get_node_ip_address()
    send_status(PoolStatus(started_on=node))
    asyncio.run(_ActorSupervisor(plan, send_status).run(_worker_plans(plan, node)))


def _share_job_folder_as_module() -> None:
    """Give the job's package to the actors as one of `py_modules`, not as a `working_dir`.

    Each node deletes a `working_dir` before unpacking it. Where nodes share a temporary folder,
    that would delete files that the learner and other nodes' players are using.
    """
    config = json.loads(os.environ[_JOB_CONFIG])
    runtime_env = config["runtime_env"]
    runtime_env["py_modules"] = [runtime_env.pop("working_dir")]
    os.environ[_JOB_CONFIG] = json.dumps(config)


def _worker_plans(plan: PoolPlan, node: str) -> list[WorkerPlan]:
    work = plan.work
    count = plan.workers
    if plan.cluster is not None:
        count = count or placement.count_workers(plan.cluster, len(work.numbers), _live_nodes())
        address = work.learner.address
        if address.is_wildcard:
            learner = replace(work.learner, address=address.with_host(node))
            work = work.model_copy(update={"learner": learner})
    return work.split(count or 1)


def _live_nodes() -> list[placement.Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _cause(error: RayError) -> str:
    cause = getattr(error, "cause", None)
    return str(cause if isinstance(cause, CorralError) else error)


class _HeartbeatTimeoutError(Exception):
    """An actor has sent no heartbeat in time: it is suspended, or its simulation is stuck."""


async def _next_within(stream: Any, timeout_s: float) -> Any:
    async def fetch() -> Any:
        reference = await anext(stream)
        return await reference

    item = asyncio.create_task(fetch())
    silence = SilenceTimer()
    while True:
        await asyncio.wait([item], timeout=1.0)
        if item.done():
            return item.result()
        if silence.seconds() > timeout_s:
            item.cancel()
            raise _HeartbeatTimeoutError


class _ActorSupervisor:
    """Replaces dead actors. Ray's own restarts would hide which actors are unplaced, and why."""

    def __init__(self, plan: PoolPlan, send_status: Callable[[PoolStatus], None]) -> None:
        self._cluster = plan.cluster
        self._send_status = send_status
        # By worker name: the resources that its actor waits for, and since when.
        self._unplaced: dict[str, tuple[placement.Resources, float]] = {}
        self._first_step_s: dict[str, float] = {}  # of each worker's current actor
        self._history = plan.work.history

    async def run(self, workers: list[WorkerPlan]) -> None:
        reporting = asyncio.create_task(self._report(len(workers)))
        working = asyncio.gather(*map(self._supervise, workers))
        await asyncio.wait([working, reporting], return_when="FIRST_COMPLETED")
        if reporting.done():  # Reporting ends only by an exception, which this raises.
            reporting.result()
        errors = working.result()
        if not all(errors):
            return
        if len(errors) == 1:
            raise CorralError(errors[0])
        raise CorralError(f"Every worker failed. {errors[0]}")

    async def _supervise(self, worker: WorkerPlan) -> str:
        """Restart a worker's actor until the worker ends, and return its error, if any."""
        backoff = Backoff()
        restarts = 0
        while True:
            try:
                return await self._run_actor(worker)
            except _HeartbeatTimeoutError:
                if not self._history.has_stepped:
                    raise CorralError(STARTUP_HANG_MESSAGE) from None
                failure = f"has been silent for {worker.heartbeat_timeout_s:g} s"
            except RayError as error:
                never_ran = isinstance(error, RayActorError) and error.actor_init_failed
                is_fatal = never_ran or isinstance(error, _FATAL_ERRORS)
                never_stepped = restarts >= _MAX_STARTUP_RESTARTS and not self._history.has_stepped
                if self._cluster is None and (is_fatal or never_stepped):
                    raise
                if is_fatal:
                    reason = f"{worker.name} cannot run on its node: {_cause(error)}"
                    self._warn(reason)
                    return reason
                failure = "has died, or its node has"
            self._warn(f"{worker.name} {failure}. It will be replaced.")
            uptime_s = time.monotonic() - self._first_step_s.pop(worker.name, math.inf)
            await asyncio.sleep(backoff.next_delay_s(max(0.0, uptime_s)))
            worker = worker.model_copy(update={"history": self._history})
            restarts += 1

    async def _run_actor(self, worker: WorkerPlan) -> str:
        cluster = self._cluster
        players = len(worker.numbers)
        required = {"CPU": 1.0} if cluster is None else placement.actor_resources(cluster, players)
        options = ray.remote(
            num_cpus=required.get("CPU", 0),
            num_gpus=required.get("GPU", 0),
            scheduling_strategy="SPREAD",
        )
        actor: Any = options(RolloutActor).remote()
        self._unplaced[worker.name] = required, time.monotonic()
        try:
            node, pid = await actor.locate.remote()
        finally:
            del self._unplaced[worker.name]
        cluster_json = None if cluster is None else cluster.to_json()
        heartbeats = actor.run.remote(worker.to_json(), cluster_json)
        try:
            return await self._follow_heartbeats(worker, heartbeats)
        except _HeartbeatTimeoutError:
            # Not every version of Ray can kill an actor that does not answer.
            same_node: Any = NodeAffinitySchedulingStrategy(node, soft=False)
            kill_task = ray.remote(num_cpus=0, scheduling_strategy=same_node)(kill_process)
            kill_task.remote(pid)
            ray.kill(actor)
            raise

    async def _follow_heartbeats(self, worker: WorkerPlan, heartbeats: Any) -> str:
        """Read what `RolloutActor.run` yields, and return the worker's error, if any."""
        timeout_s = worker.heartbeat_timeout_s + _STARTUP_GRACE_S
        while True:
            heartbeat = await _next_within(heartbeats, timeout_s)
            if isinstance(heartbeat, str):
                return heartbeat
            timeout_s = worker.heartbeat_timeout_s
            history = PlayerHistory(**heartbeat)
            self._history = self._history.merged_with(history)
            if history.has_stepped:
                self._first_step_s.setdefault(worker.name, time.monotonic())

    async def _report(self, workers: int) -> list[str]:
        throttle = placement.PlacementWarningThrottle()
        while True:
            await asyncio.sleep(1.0)
            self._send_status(PoolStatus(history=self._history))
            if self._cluster is None:
                if self._unplaced and not _live_nodes():
                    raise RuntimeError("Ray's node has died.")  # The pool starts another Ray.
                continue
            now_s = time.monotonic()
            cutoff_s = now_s - _PLACEMENT_WARNING_S
            late = [required for required, since_s in self._unplaced.values() if since_s < cutoff_s]
            if throttle.is_due(len(late), now_s):
                cause = placement.explain_wait(late[0], _live_nodes(), ray.available_resources())
                self._warn(
                    f"{len(late)} of {workers} workers have no place yet. One needs {cause}. The "
                    "run goes on without them. Add nodes, or change --num-envs, "
                    "--num-workers, --cpus-per-env or --gpus-per-env."
                )

    def _warn(self, text: str) -> None:
        self._send_status(PoolStatus(notice=Notice(text, is_warning=True)))
