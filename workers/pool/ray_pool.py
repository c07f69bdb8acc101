"""Workers as actors on Ray, which places them and carries no data."""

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
from workers.envs.restarts import Backoff
from workers.envs.silence import SilenceTimer
from workers.plan import STUCK_AT_START, PoolPlan, PoolStatus, WorkerPlan
from workers.pool import placement
from workers.pool.ray_actor import RolloutActor, kill_process

_OBJECT_STORE_BYTES = 80 << 20  # Ray's least; it would otherwise claim a third of the memory.
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # how a job tells its driver of its runtime environment
_MAX_FRUITLESS_RESTARTS = 3  # on an embedded Ray, before any player has stepped
_START_PATIENCE_S = 120.0  # for an actor's imports, on top of its plan's
# Any other error is a death, such as one by Ray's memory monitor.
_HOPELESS = (ActorUnschedulableError, RayTaskError, RuntimeEnvSetupError)
_PLACEMENT_PATIENCE_S = 10.0


def run_on_ray(plan: PoolPlan, tell: Callable[[PoolStatus], None]) -> None:
    """Start or join Ray, and keep the actors alive until the learner dismisses them.

    Args:
        plan: With a `ray_folder`, this process must have `quiet_ray.environment` for it.
        tell: Takes news for the run.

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
            _temp_dir=str(plan.ray_folder / "ray"),  # Ray opens this to all, but not its parent.
        )
    else:
        if plan.cluster.is_shipped:
            _share_job_folder_as_module()
        ray.init(address=plan.cluster.address)
    node = ray.util.get_node_ip_address()
    tell(PoolStatus(started_on=node))
    asyncio.run(_Crew(plan, tell).work(_workers(plan, node)))


def _share_job_folder_as_module() -> None:
    """Have the actors get the job's package as one of `py_modules`, not as a `working_dir`.

    Each node deletes a `working_dir` before it unpacks it. Where nodes share a temporary folder,
    that would pull it from under the learner and the other nodes' players.
    """
    config = json.loads(os.environ[_JOB_CONFIG])
    runtime_env = config["runtime_env"]
    runtime_env["py_modules"] = [runtime_env.pop("working_dir")]
    os.environ[_JOB_CONFIG] = json.dumps(config)


def _workers(plan: PoolPlan, node: str) -> list[WorkerPlan]:
    work, count = plan.work, plan.workers
    if plan.cluster is not None:
        count = count or placement.count_workers(plan.cluster, len(work.numbers), _live_nodes())
        if (address := work.learner.address).is_wildcard:
            learner = replace(work.learner, address=address.on(node))
            work = work.model_copy(update={"learner": learner})
    return work.split(count or 1)


def _live_nodes() -> list[placement.Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _cause(error: RayError) -> str:
    cause = getattr(error, "cause", None)
    return str(cause if isinstance(cause, CorralError) else error)


class _SilentActorError(Exception):
    """An actor is suspended, or its simulation is stuck."""


async def _next_within(stream: Any, patience_s: float) -> Any:
    async def fetch() -> Any:
        return await (await anext(stream))

    item, silence = asyncio.create_task(fetch()), SilenceTimer()
    while not (await asyncio.wait([item], timeout=1.0))[0]:
        if silence.seconds() > patience_s:
            item.cancel()
            raise _SilentActorError
    return item.result()


class _Crew:
    """Replaces actors itself: Ray's own restarts would hide who is waiting for a place, and why."""

    def __init__(self, plan: PoolPlan, tell: Callable[[PoolStatus], None]) -> None:
        self._cluster, self._tell = plan.cluster, tell
        self._unplaced: dict[str, tuple[placement.Resources, float]] = {}  # and since when
        self._first_step_s: dict[str, float] = {}  # of each worker's present actor
        self._has_stepped = False

    async def work(self, workers: list[WorkerPlan]) -> None:
        reporting = asyncio.create_task(self._report(len(workers)))
        working = asyncio.gather(*map(self._keep_alive, workers))
        (first, *_), _ = await asyncio.wait([working, reporting], return_when="FIRST_COMPLETED")
        errors = first.result()  # Reporting ends only by an exception.
        if all(errors):
            raise CorralError(
                errors[0] if len(errors) == 1 else f"Every worker failed. {errors[0]}"
            )

    async def _keep_alive(self, worker: WorkerPlan) -> str:
        """Return the error with which the worker ended, if any."""
        backoff, restarts = Backoff(), 0
        while True:
            try:
                return await self._live_once(worker)
            except _SilentActorError:
                if not self._has_stepped:
                    raise CorralError(STUCK_AT_START) from None
                what = f"has been silent for {worker.patience_s:g} s"
            except RayError as error:
                never_ran = isinstance(error, RayActorError) and error.actor_init_failed
                is_hopeless = never_ran or isinstance(error, _HOPELESS)
                is_fruitless = restarts >= _MAX_FRUITLESS_RESTARTS and not self._has_stepped
                if self._cluster is None and (is_hopeless or is_fruitless):
                    raise
                if is_hopeless:
                    self._warn(reason := f"{worker.name} cannot run on its node: {_cause(error)}")
                    return reason
                what = "has died, or its node has"
            self._warn(f"{worker.name} {what}. It will be replaced.")
            worked_s = time.monotonic() - self._first_step_s.pop(worker.name, math.inf)
            await asyncio.sleep(backoff.pause_after(max(0.0, worked_s)))
            if self._has_stepped:
                worker = worker.model_copy(update={"has_stepped": True})
            restarts += 1

    async def _live_once(self, worker: WorkerPlan) -> str:
        cluster = self._cluster
        wanted = {"CPU": 1.0} if cluster is None else placement.demand(cluster, len(worker.numbers))
        options = ray.remote(
            num_cpus=wanted.get("CPU", 0),
            num_gpus=wanted.get("GPU", 0),
            scheduling_strategy="SPREAD",
        )
        actor: Any = options(RolloutActor).remote()
        self._unplaced[worker.name] = wanted, time.monotonic()
        try:
            node, pid = await actor.locate.remote()
        finally:
            del self._unplaced[worker.name]
        heartbeats = actor.run.remote(worker.to_json(), cluster and cluster.to_json())
        patience_s = worker.patience_s + _START_PATIENCE_S
        try:
            while not isinstance(beat := await _next_within(heartbeats, patience_s), str):
                patience_s = worker.patience_s
                if beat:
                    self._has_stepped = True
                    self._first_step_s.setdefault(worker.name, time.monotonic())
        except _SilentActorError:
            # Not every version of Ray can kill an actor that does not answer.
            there: Any = NodeAffinitySchedulingStrategy(node, soft=False)
            ray.remote(num_cpus=0, scheduling_strategy=there)(kill_process).remote(pid)
            ray.kill(actor)
            raise
        return beat

    async def _report(self, workers: int) -> list[str]:
        reminder = placement.Reminder()
        while True:
            await asyncio.sleep(1.0)
            self._tell(PoolStatus(has_stepped=self._has_stepped))
            if self._cluster is None:
                if self._unplaced and not _live_nodes():
                    raise RuntimeError("Ray's node has died.")  # The pool starts another Ray.
                continue
            now_s = time.monotonic()
            late = [
                w
                for w, since_s in self._unplaced.values()
                if now_s - since_s > _PLACEMENT_PATIENCE_S
            ]
            if reminder.is_due(len(late), now_s):
                cause = placement.explain_wait(late[0], _live_nodes(), ray.available_resources())
                self._warn(
                    f"{len(late)} of {workers} workers have no place yet. One needs {cause}. The "
                    "run goes on without them. Add nodes, or change --num-envs, "
                    "--num-workers, --cpus-per-env or --gpus-per-env."
                )

    def _warn(self, text: str) -> None:
        self._tell(PoolStatus(notice=Notice(text, is_warning=True)))
