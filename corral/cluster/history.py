"""What a cluster's earlier jobs say of a run."""

from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import urlsplit

from corral.cluster.jobs import Cluster

RUN_ID, FOLDER = "corral_run_id", "corral_folder"
"""The keys of a job's metadata."""


class PastJob(NamedTuple):
    """A submitted run whose learner got as far as a node."""

    job_id: str
    run_id: str
    folder: str
    node: str
    is_live: bool


def past_jobs(cluster: Cluster) -> list[PastJob]:
    """List those that the cluster remembers, newest first.

    Args:
        cluster: The one to ask.
    """
    return [
        PastJob(
            str(job.submission_id),
            metadata[RUN_ID],
            metadata[FOLDER],
            node,
            not job.status.is_terminal(),
        )
        for job in cluster.jobs()
        if FOLDER in (metadata := job.metadata or {})
        and (node := urlsplit(job.driver_agent_http_address or "").hostname)
    ]


def node_with_results(cluster: Cluster, jobs: Collection[PastJob], folder: str) -> str | None:
    """Find the live node on which a run last trained. Without a shared disk, only it has them.

    Args:
        cluster: The one to ask.
        jobs: From `past_jobs`.
        folder: The run's.
    """
    alive = {node.address for node in cluster.nodes()}
    tried = list(
        dict.fromkeys(job.node for job in jobs if job.folder == folder and job.node in alive)
    )
    for node in tried[:-1]:  # A job may have failed there before it wrote anything.
        (survey,) = cluster.run_errand("survey", f"{folder}/configuration.yaml", node=node)
        if survey["has_file"]:
            return node
    return tried[-1] if tried else None
