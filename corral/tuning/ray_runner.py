"""Running trials as tasks on a Ray cluster that this machine is a node of."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from corral.tuning.records import Measurement
from corral.tuning.trial import TrialJob, limited_environ, train
from trainer_service.core.errors import CorralError
from trainer_service.transport.tokens import without_token

log = logging.getLogger(__name__)

_POLL_S = 0.2


class RayRunner:
    """Runs each trial as a Ray task, which reserves the cores and the GPU that the trial uses."""

    def __init__(self, *, parallel: int | None, cpus: int, gpus: int) -> None:
        """Take `--parallel`, and what each trial reserves."""
        self._parallel = parallel
        self._cpus = cpus
        self._gpus = gpus
        # Ray's retries would number a task's results from the start again, and so drop some.
        self._task = ray.remote(num_cpus=cpus, num_gpus=gpus, max_retries=0)(_train_on_node)
        if not self._room():
            log.warning(
                "No node has the %d CPU(s) and %d GPU(s) of a trial. The search waits for one.",
                cpus,
                gpus,
            )

    def capacity(self) -> int:
        return self._parallel or max(1, self._room())

    def run(self, job: TrialJob, stop: Event) -> Iterator[Measurement]:
        # Cancelling a task would not wait for the trial to save, so the task polls this queue.
        stop_requests = _make_queue_on_this_node()
        try:
            results = self._task.remote(job, self._cpus, stop_requests)
            yield from _follow(results, stop, stop_requests)
        except RayTaskError as error:
            is_explained = isinstance(error.cause, CorralError)
            raise CorralError(str(error.cause if is_explained else error)) from None
        except RayError as error:
            raise CorralError(f"Ray has lost the trial's task: {error}") from None
        finally:
            stop_requests.shutdown(force=True)

    def _room(self) -> int:
        """Count the trials that the live nodes can hold at once."""
        total = 0
        for node in ray.nodes():
            if node["Alive"]:
                fitting = node["Resources"].get("CPU", 0) // self._cpus
                if self._gpus:
                    fitting = min(fitting, node["Resources"].get("GPU", 0) // self._gpus)
                total += int(fitting)
        return total


@contextmanager
def joining_cluster(address: str) -> Iterator[None]:
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL)
    except (ConnectionError, ValueError) as error:
        raise CorralError(f"Cannot join the Ray cluster at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _make_queue_on_this_node() -> Queue:
    """Make a queue that the loss of another node does not take with it."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})


def _follow(results: Any, stop: Event, stop_requests: Queue) -> Iterator[Measurement]:
    """Yield the measurements of `_train_on_node` until the task ends, and pass a stop on to it."""
    while not _has_next(results):
        if stop.is_set():
            ray.cancel(results)  # The task is still waiting for a node, so it has nothing to save.
            return
    while True:
        if stop.is_set() and stop_requests.empty():
            stop_requests.put(True)
        if _has_next(results):
            reference = next(results, None)
            if reference is None:
                return
            if measurement := ray.get(reference):
                yield measurement


def _has_next(results: Any) -> bool:
    """Wait briefly, and return whether the task has a result to read or has ended."""
    ready, _ = ray.wait([results], timeout=_POLL_S)
    return bool(ready)


def _train_on_node(job: TrialJob, cores: int, stop_requests: Queue) -> Iterator[Measurement | None]:
    """Yield None to say that the task has started, and then the trial's measurements."""
    yield None
    nodes_environ = dict(without_token(os.environ))
    nodes_environ.pop("RAY_AUTH_TOKEN", None)
    # Whether Ray hides the other GPUs itself depends on its release and its settings.
    gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
    environ = limited_environ(nodes_environ, cores, gpus)
    yield from train(job, environ, must_stop=lambda: not stop_requests.empty())
