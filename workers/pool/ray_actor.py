"""A worker inside a process of Ray's."""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import ray

from trainer_service.transport.tokens import without_token
from workers.plan import ClusterPlan, WorkerPlan


class RolloutActor:
    """Takes its plan in a call, since Ray shows an actor's other details in its dashboard."""

    def locate(self) -> tuple[str, int]:
        """Return the id of the node on which Ray has placed it, and that of its process."""
        return ray.get_runtime_context().get_node_id(), os.getpid()

    def run(self, plan_json: str, cluster_json: str | None) -> Iterator[bool | str]:
        """Work until the learner says stop.

        Args:
            plan_json: A `WorkerPlan`.
            cluster_json: A `ClusterPlan`, unless Ray is embedded.

        Yields:
            The worker's heartbeats, and at last its error, which may be empty.
        """
        from workers.worker import Worker  # Ray's driver would import it for nothing.

        plan = WorkerPlan.from_json(plan_json)
        if cluster_json is not None:
            node = ray.util.get_node_ip_address()
            plan = _adapt_to_node(plan, ClusterPlan.from_json(cluster_json), node)
        # A Gymnasium environment runs in this process, and expects the user's surroundings.
        os.chdir(plan.players.working_dir)
        os.environ.update(plan.players.environ)
        worker = Worker(plan)
        yield from worker.heartbeats()
        yield worker.farewell.error


def kill_process(pid: int) -> None:
    """Kill an actor that cannot be asked to exit. This is a task for its node.

    Args:
        pid: From `RolloutActor.locate`.
    """
    with suppress(psutil.NoSuchProcess):
        psutil.Process(pid).kill()


def _adapt_to_node(plan: WorkerPlan, cluster: ClusterPlan, node: str) -> WorkerPlan:
    """Use the node's own environment, and the run's folders only if the node has them too."""
    working_dir, logs = plan.players.working_dir, plan.players.logs
    if cluster.is_shipped:
        working_dir = Path(__file__).parents[1]  # This very file came in the package.
    for name in cluster.executables:  # Ray unpacks a job without its files' modes.
        path = working_dir / name
        path.chmod(path.stat().st_mode | stat.S_IXUSR)
    environ = without_token(os.environ)
    environ.pop("RAY_AUTH_TOKEN", None)
    own = {
        "working_dir": working_dir if working_dir.is_dir() else Path.cwd(),
        "logs": logs if os.access(logs, os.W_OK) else Path(tempfile.mkdtemp(prefix="corral-logs-")),
        "environ": environ,
    }
    return plan.model_copy(update={"host": node, "players": plan.players.model_copy(update=own)})
