"""Finding a submitted run's results on a cluster and downloading them, even after the job ends."""

import base64
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from corral.cluster.jobs import Cluster, node_of
from trainer_service.config.run import CheckpointSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.output.file_transfer import FileChunk, write_chunks

# The keys of a job's metadata
RUN_ID_KEY = "corral_run_id"
FOLDER_KEY = "corral_folder"


class JobRecord(NamedTuple):
    """A submitted run whose learner was placed on a node."""

    job_id: str
    run_id: str
    folder: str
    node: str
    is_live: bool


def remote_results_dir(options: CheckpointSettings) -> PurePosixPath:
    """Return the results folder on the learner's node.

    Ray deletes a job's working folder, so a relative `results_dir` is placed in the node's home
    folder. So is a path in this machine's home folder, because the shell has already expanded `~`.
    """
    path = options.results_dir
    if path.is_relative_to(Path.home()):
        path = path.relative_to(Path.home())
    return PurePosixPath("~", path.as_posix())


def remote_run_folder(options: CheckpointSettings) -> str:
    return str(remote_results_dir(options) / options.run_id)


def list_job_records(cluster: Cluster) -> list[JobRecord]:
    """List the cluster's corral runs, newest first."""
    records = []
    for job in cluster.jobs():
        metadata = job.metadata or {}
        node = node_of(job)
        if FOLDER_KEY in metadata and node:
            record = JobRecord(
                job_id=str(job.submission_id),
                run_id=metadata[RUN_ID_KEY],
                folder=metadata[FOLDER_KEY],
                node=node,
                is_live=not job.status.is_terminal(),
            )
            records.append(record)
    return records


def find_results_node(cluster: Cluster, jobs: Collection[JobRecord], folder: str) -> str | None:
    """Find the live node where a run last trained, which is the node that has its files."""
    alive = {node.address for node in cluster.nodes()}
    nodes = dict.fromkeys(job.node for job in jobs if job.folder == folder)  # newest first
    candidates = [node for node in nodes if node in alive]
    for node in candidates[:-1]:  # A job may have failed on a node before writing anything.
        (probe,) = cluster.run_node_task("probe", f"{folder}/configuration.yaml", node=node)
        if probe["has_file"]:
            return node
    return candidates[-1] if candidates else None


def fetch_results(address: str, name: str, output: Path, *, whole_run: bool) -> list[Path]:
    """Download a run's saved models from the learner's node, and return the files' paths.

    Args:
        address: The cluster's dashboard.
        name: A job id, or a run id, which selects the run's newest job.
        whole_run: Download the whole run folder instead.

    Raises:
        CorralError: There is no such job, or none of its files can be reached.
    """
    cluster = Cluster(address)
    jobs = list_job_records(cluster)
    job = next((job for job in jobs if name in (job.job_id, job.run_id)), None)
    if job is None:
        run_ids = ", ".join(sorted({job.run_id for job in jobs})) or "none"
        raise CorralError(
            f"No job or run called {name!r} has started on the cluster. Its runs: {run_ids}."
        )

    # If the node is gone, `node` is None and the head is tried, which may share the disk.
    node = find_results_node(cluster, jobs, job.folder)
    pattern = "**/*" if whole_run else "*.onnx"
    chunks = _download(cluster, job.folder, pattern, node)
    if paths := write_chunks(chunks, output, models_only=not whole_run):
        return paths
    where = node or f"the head, and the learner's node {job.node} is gone"
    raise CorralError(f"Nothing has been saved in {job.folder} on {where}.")


def fetch_configuration(address: str, options: CheckpointSettings, output: Path) -> Path | None:
    """Download a run's `configuration.yaml` into `output`. Return None if the run has none."""
    cluster = Cluster(address)
    folder = remote_run_folder(options)
    node = find_results_node(cluster, list_job_records(cluster), folder)
    chunks = _download(cluster, folder, "configuration.yaml", node)
    paths = write_chunks(chunks, output, models_only=False)
    return paths[0] if paths else None


def _download(cluster: Cluster, folder: str, pattern: str, node: str | None) -> Iterator[FileChunk]:
    with closing(cluster.run_node_task("send", folder, pattern, node=node)) as results:
        for path, data in results:
            yield FileChunk(path, base64.b64decode(data))
