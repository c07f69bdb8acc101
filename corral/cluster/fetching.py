"""Bringing a job's results home, also after it has ended."""

import base64
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from corral.cluster.history import node_with_results, past_jobs
from corral.cluster.jobs import Cluster
from corral.cluster.submitting import results_dir
from trainer_service.config.run import CheckpointSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.file_transfer import FileChunk, write_chunks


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
    pieces = _send(cluster, job.folder, "**/*" if whole_run else "*.onnx", node)
    if paths := write_chunks(pieces, output, models_only=not whole_run):
        return paths
    where = node or f"the head, and the learner's node {job.node} is gone"
    raise CorralError(f"Nothing has been saved in {job.folder} on {where}.")


def fetch_configuration(address: str, options: CheckpointSettings, output: Path) -> Path | None:
    """Fetch a run's stored `configuration.yaml`, and return the copy, if the run has one.

    Args:
        address: The cluster's.
        options: Name the run.
        output: The folder to write to.
    """
    cluster, folder = Cluster(address), str(results_dir(options) / options.run_id)
    node = node_with_results(cluster, past_jobs(cluster), folder)
    pieces = _send(cluster, folder, "configuration.yaml", node)
    return next(iter(write_chunks(pieces, output, models_only=False)), None)


def _send(cluster: Cluster, folder: str, pattern: str, node: str | None) -> Iterator[FileChunk]:
    with closing(cluster.run_errand("send", folder, pattern, node=node)) as answers:
        for path, data in answers:
            yield FileChunk(path, base64.b64decode(data))
