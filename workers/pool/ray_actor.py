"""The Ray actor that runs one worker."""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import ray

from trainer_service.transport.tokens import without_token
from workers.plan import ClusterPlan, WorkerPlan


class RolloutActor:
    """Gets its plan through `run`, since Ray's dashboard shows an actor's other details."""

    def locate(self) -> tuple[str, int]:
        """Return the actor's node id and process id."""
        return ray.get_runtime_context().get_node_id(), os.getpid()

    def run(self, plan_json: str, cluster_json: str | None) -> Iterator[dict[str, Any] | str]:
        """Run a worker until the learner stops it.

        Args:
            plan_json: A `WorkerPlan`.
            cluster_json: A `ClusterPlan`, or None if Ray is embedded.

        Yields:
            The worker's heartbeats, and finally its error, which may be empty.
        """
        from workers.worker import Worker  # Deferred, since Ray's driver does not need it.

        plan = WorkerPlan.from_json(plan_json)
        if cluster_json is not None:
            node = ray.util.get_node_ip_address()
            plan = _adapt_to_node(plan, ClusterPlan.from_json(cluster_json), node)
        # A Gymnasium environment runs in this process, and needs the user's folder and variables.
        os.chdir(plan.players.working_dir)
        os.environ.update(plan.players.environ)
        worker = Worker(plan)
        for history in worker.heartbeats():
            yield history.model_dump()
        yield worker.farewell.error


def kill_process(pid: int) -> None:
    """Kill an unresponsive actor's process. Run this as a Ray task on the actor's node."""
    with suppress(psutil.NoSuchProcess):
        psutil.Process(pid).kill()


def _adapt_to_node(plan: WorkerPlan, cluster: ClusterPlan, node: str) -> WorkerPlan:
    """Use the node's environment variables, and the run's folders only if the node has them."""
    working_dir = plan.players.working_dir
    logs = plan.players.logs
    if cluster.is_shipped:
        working_dir = Path(__file__).parents[2]  # This file is part of the job's package.
    for name in cluster.executables:  # Ray unpacks a job without its files' modes.
        path = working_dir / name
        path.chmod(path.stat().st_mode | stat.S_IXUSR)
    environ = without_token(os.environ)
    environ.pop("RAY_AUTH_TOKEN", None)
    if not working_dir.is_dir():
        working_dir = Path.cwd()
    if not os.access(logs, os.W_OK):
        logs = Path(tempfile.mkdtemp(prefix="corral-logs-"))
    overrides = {"working_dir": working_dir, "logs": logs, "environ": environ}
    players = plan.players.model_copy(update=overrides)
    return plan.model_copy(update={"host": node, "players": players})
