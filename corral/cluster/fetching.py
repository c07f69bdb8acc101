"""Bringing a job's results home, also after it has ended."""

import base64
from pathlib import Path

from corral.cluster.jobs import Cluster, node_of
from corral.cluster.submitting import FOLDER, RUN_ID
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
    ours = [(job, job.metadata) for job in cluster.jobs() if FOLDER in (job.metadata or {})]
    matches = (
        (node_of(job), about[FOLDER])
        for job, about in ours
        if about and name in (job.submission_id, about[RUN_ID]) and node_of(job)
    )
    node, folder = next(matches, (None, ""))
    if node is None:
        known = ", ".join(sorted({about[RUN_ID] for _, about in ours if about})) or "none"
        raise CorralError(f"No job or run called {name!r} has started there. Its runs: {known}.")

    # With that node gone, a disk that the head shares is the only hope.
    is_alive = node in (each.address for each in cluster.nodes())
    pattern = "**/*" if whole_run else "*.onnx"
    answers = cluster.run_errand("send", folder, pattern, node=node if is_alive else None)
    pieces = (Piece(path, base64.b64decode(data)) for path, data in answers)
    if paths := unpack(pieces, output, models_only=not whole_run):
        return paths
    where = node if is_alive else f"the head, and the learner's node {node} is gone"
    raise CorralError(f"Nothing has been saved in {folder} on {where}.")
