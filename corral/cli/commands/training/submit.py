"""`corral submit`: start a run as a job on a Ray cluster, and follow its log."""

import logging
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from corral.cli import mlagents_flags, run_flags
from corral.credentials import load_or_create_token, read_token, token_file
from corral.runtime.launch_check import check_launch, given_now
from corral.runtime.listeners import needs_tls
from corral.runtime.request import RunRequest
from corral.runtime.resolution import check_worker_flags, resolve_settings
from corral.runtime.run import LISTENING
from trainer_service.config.run import CheckpointSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.output.commands import command_line
from trainer_service.core.output.logs import printable
from trainer_service.runs.run_folder import RunFolder
from trainer_service.transport.address import Address

if TYPE_CHECKING:
    from corral.cluster.jobs import Cluster

log = logging.getLogger(__name__)

_FORWARDED = (*run_flags.LEARNER, *run_flags.WORKERS)


@click.command(
    cls=mlagents_flags.Command,
    params=[
        run_flags.CONFIG,
        click.Option(
            ["--address"], required=True, metavar="URL", help="The cluster's: http://HEAD:8265."
        ),
        click.Option(["--no-wait"], is_flag=True, help="Return once the learner is up."),
        click.Option(
            ["--learner-resource", "learner_resources"],
            multiple=True,
            metavar="NAME",
            help="Put the learner on a node with this Ray resource, such as node:10.0.0.5.",
        ),
        click.Option(
            ["--wait-for-node"], is_flag=True, help="Submit even if no node suits the learner yet."
        ),
        *mlagents_flags.options(),
        *run_flags.COMMON,
        *_FORWARDED,
    ],
    short_help="Train on a Ray cluster, as a job.",
    help="Ship CONFIG, its demos and the build to a Ray cluster, train there, and follow the log. "
    "--results-dir, --tls-cert and --tls-key are paths on the learner's node.",
)
def submit(
    address: str,
    no_wait: bool,
    learner_resources: tuple[str, ...],
    wait_for_node: bool,
    **values: Any,
) -> None:
    request = run_flags.read_request(**values)
    with tempfile.TemporaryDirectory(prefix="corral-") as scratch:
        settings = resolve_settings(request, partial(_fetch_stored_config, address, Path(scratch)))
    check_worker_flags(request, settings, on_cluster=True)
    options = settings.checkpoint_settings
    RunFolder(options.results_dir, options.run_id)  # Validates the run id.
    listen = None if request.listen is None else Address.parse(request.listen)
    if not all(path[0] in "/~" for path in (request.tls_cert, request.tls_key) if path):
        raise CorralError("--tls-cert and --tls-key are not shipped. Give full paths on the node.")
    token = read_token(request.token_file)

    from corral.cluster import jobs, results, submitting  # Ray is slow to import.

    cluster = jobs.Cluster(address)
    run_key = f"{cluster.address} {results.remote_results_dir(options) / options.run_id}"
    if request.config is None and not token_file(run_key).exists():  # not submitted from here
        check_launch(settings.env_settings, given_now(request))
    if token is None:
        token, file = load_or_create_token(run_key)
        log.info("The run's token is in %s, where later commands on this machine find it.", file)
    secrets = [request.token_file] if request.token_file else []
    has_own_certificate = bool(request.tls_cert)
    submission = submitting.Submission(
        settings,
        list(_forwarded_flags(request)),
        token,
        has_own_certificate or needs_tls(listen, plaintext=request.plaintext),
        has_own_certificate,
        learner_resources,
        wait_for_node,
        secrets,
    )
    try:
        job_id = submitting.submit(cluster, submission)
    except KeyboardInterrupt:
        raise CorralError("Interrupted before the run was submitted.") from None
    log.info("Job: %s", job_id)
    job_arguments = command_line([job_id, "--address", cluster.address])
    try:
        _follow_log(cluster, job_id, until_listening=no_wait)
    except KeyboardInterrupt:
        log.info("The job goes on. To save and stop it: ray job stop %s", job_arguments)
    log.info("To fetch its models: corral pull %s", job_arguments)


def _fetch_stored_config(address: str, scratch: Path, options: CheckpointSettings) -> Path | None:
    from corral.cluster.results import fetch_configuration  # Ray is slow to import.

    return fetch_configuration(address, options, scratch)


def _forwarded_flags(request: RunRequest) -> Iterator[str]:
    """Yield the flags for the job's entry point, which Ray takes as a command line."""
    for option in _FORWARDED:
        if (value := getattr(request, str(option.name))) is not None and value is not False:
            yield option.opts[0] + ("" if value is True else f"={value}")


def _follow_log(cluster: "Cluster", job_id: str, *, until_listening: bool) -> None:
    has_log = False
    for line in cluster.follow(job_id):
        has_log = True
        click.echo(printable(line.expandtabs()))
        if until_listening and line.startswith(f"[INFO] {LISTENING}"):
            return
    if (job := cluster.job(job_id)).status == "FAILED":
        repeats_log = has_log and job.driver_exit_code is not None
        raise CorralError(f"The job {job_id} failed." + ("" if repeats_log else f" {job.message}"))
