"""Bringing a job's results home, also after it has ended."""

import base64
from pathlib import Path

from corral.cluster.history import node_with_results, past_jobs
from corral.cluster.jobs import Cluster
from trainer_service.core.errors import CorralError
from trainer_service.core.parcels import Piece, unpack


def fetch_results(address: str, name: str, output: Path, *, whole_run: bool) -> list[Path]:
    """Have the learner's node send what the run has saved, and list the files.

    Args:
        address: The cluster's.
        name: A job's id, or a run's, which stands for its newest job.
        output: The folder to write to.
        whole_run: Not only the models.

    Raises:
        CorralError: There is no such job, or it has saved nothing that can be reached.
    """
    cluster = Cluster(address)
    jobs = past_jobs(cluster)
    job = next((job for job in jobs if name in (job.job_id, job.run_id)), None)
    if job is None:
        known = ", ".join(sorted({job.run_id for job in jobs})) or "none"
        raise CorralError(f"No job or run called {name!r} has started there. Its runs: {known}.")

    # With that node gone, a disk that the head shares is the only hope.
    node = node_with_results(cluster, jobs, job.folder)
    answers = cluster.run_errand("send", job.folder, "**/*" if whole_run else "*.onnx", node=node)
    pieces = (Piece(path, base64.b64decode(data)) for path, data in answers)
    if paths := unpack(pieces, output, models_only=not whole_run):
        return paths
    where = node or f"the head, and the learner's node {job.node} is gone"
    raise CorralError(f"Nothing has been saved in {job.folder} on {where}.")
