"""Chooses the Ray resources and GPUs that decide which node runs a job's learner."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from corral.cluster import results
from corral.cluster.gpus import gpus_for_device
from corral.cluster.jobs import PLACEMENT_AMOUNT, Cluster, Node
from trainer_service.core.errors import CorralError

log = logging.getLogger(__name__)

_BUILT_IN_RESOURCES = {"CPU", "GPU", "memory", "object_store_memory"}


class Placement(NamedTuple):
    """The custom Ray resources that select the learner's node, and the GPUs to reserve there."""

    resources: dict[str, float]
    gpus: int

    def on_node(self, address: str) -> "Placement":
        """Return this placement, pinned to the node with the given address."""
        return Placement(self.resources | {f"node:{address}": PLACEMENT_AMOUNT}, self.gpus)


def place_learner(
    cluster: Cluster,
    folder: str,
    *,
    resources: Sequence[str],
    device: str | None,
    wait_for_node: bool,
) -> Placement:
    """Place the learner by the user's flags, or else on the node where the run last trained.

    Args:
        folder: The run's folder on the nodes.
        resources: The custom resources that `--learner-resource` names.
        device: The value of `--torch-device`. None reserves a GPU if a matching node has one.

    Raises:
        CorralError: A resource is built into Ray, the run is still live, or no node fits and
            `wait_for_node` is false.
    """
    nodes = cluster.nodes()
    required = list(resources)
    if _BUILT_IN_RESOURCES.intersection(required):
        raise CorralError(
            "--learner-resource takes the name of a custom resource. For a GPU, give "
            "--torch-device cuda."
        )
    last_node = _find_last_node(cluster, folder)
    if last_node and not required:
        required = [f"node:{last_node}"]
    candidates = [node for node in nodes if all(name in node.resources for name in required)]
    if last_node and [node.address for node in candidates] != [last_node]:
        log.warning(
            "This run last trained on %s. Another node can resume it only from a shared disk.",
            last_node,
        )

    gpus = _count_gpus(device, candidates)
    # Ray cannot stop a job that has no node yet, so catch a mistyped resource here.
    fits = any(node.resources.get("GPU", 0) >= gpus for node in candidates)
    if not (fits or wait_for_node):
        raise _no_node_error(nodes, required, gpus)
    return Placement(dict.fromkeys(required, PLACEMENT_AMOUNT), gpus)


def _find_last_node(cluster: Cluster, folder: str) -> str | None:
    """Find the node that has the run's files. Raise `CorralError` if the run is still live."""
    jobs = results.list_job_records(cluster)
    for job in jobs:
        if job.folder == folder and job.is_live:
            raise CorralError(
                f"This run is still live as the job {job.job_id}. Stop it, or choose another "
                "--run-id."
            )
    return results.find_results_node(cluster, jobs, folder)


def _count_gpus(device: str | None, candidates: Sequence[Node]) -> int:
    if device:
        return gpus_for_device(device)
    has_gpu = any(node.resources.get("GPU", 0) >= 1 for node in candidates)
    return 1 if has_gpu else 0


def _no_node_error(nodes: Sequence[Node], required: Sequence[str], gpus: int) -> CorralError:
    needs = list(required)
    if gpus:
        needs.append("a GPU" if gpus == 1 else f"{gpus} GPUs")
    offered = {name for node in nodes for name in node.resources} - _BUILT_IN_RESOURCES
    return CorralError(
        f"No node has {' and '.join(needs)} for the learner. "
        f"The nodes have: {', '.join(sorted(offered))}. If an autoscaler will add such a node, "
        "give --wait-for-node."
    )
