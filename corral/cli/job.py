"""Submitting a run as a job on a Ray cluster, and following the job's log in the terminal."""

import logging
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from corral.credentials import load_or_create_token, read_token, token_file
from corral.runtime.listeners import needs_tls
from corral.runtime.options.declaration import Kind
from corral.runtime.options.table import OPTIONS
from corral.runtime.request import RunRequest
from corral.runtime.resolution import resolve_settings
from corral.runtime.run import LISTENING
from corral.runtime.settings.conflicts import check_worker_options
from corral.runtime.settings.launch_check import check_launch, given_now
from trainer_service.config.run import CheckpointSettings, RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.output.commands import command_line
from trainer_service.core.output.logs import printable
from trainer_service.runs.run_folder import RunFolder
from trainer_service.transport.address import Address

if TYPE_CHECKING:
    from corral.cluster.jobs import Cluster

log = logging.getLogger(__name__)


def submit_job(
    request: RunRequest, address: str, learner_resources: tuple[str, ...], *, wait_for_node: bool
) -> "tuple[Cluster, str]":
    """Check a request here, and submit it. Return the cluster and the job's id."""
    options = request.options
    settings = _resolve_job_settings(request, address)
    listen_text = options.get("listen")
    listen = None if listen_text is None else Address.parse(listen_text)
    for path in (options.get("tls_cert"), options.get("tls_key")):
        if path and not str(path).startswith(("/", "~")):
            raise CorralError(
                "--tls-cert and --tls-key are not shipped. Give full paths on the node."
            )
    token_path = options.get("token_file")
    users_token_file = None if token_path is None else Path(token_path)
    token = read_token(users_token_file)

    from corral.cluster import jobs, results, submitting  # Ray is slow to import.

    cluster = jobs.Cluster(address)
    checkpoints = settings.checkpoint_settings
    run_key = f"{cluster.address} {results.remote_results_dir(checkpoints) / checkpoints.run_id}"
    was_submitted_from_here = token_file(run_key).exists()
    if request.config is None and not was_submitted_from_here:
        check_launch(settings.env_settings, given_now(request))
    if token is None:
        token, file = load_or_create_token(run_key)
        log.info("The run's token is in %s, where later commands on this machine find it.", file)
    has_own_certificate = bool(options.get("tls_cert"))
    uses_tls = has_own_certificate or needs_tls(listen, plaintext="plaintext" in options)
    secrets = [users_token_file] if users_token_file else []
    submission = submitting.Submission(
        settings,
        job_flags(options),
        token,
        uses_tls,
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
    return cluster, job_id


def follow_job(cluster: "Cluster", job_id: str, *, until_listening: bool) -> None:
    """Print the job's log until its end, Ctrl-C, or with `until_listening` the learner's start."""
    job_arguments = command_line([job_id, "--address", cluster.address])
    try:
        _print_log(cluster, job_id, until_listening=until_listening)
    except KeyboardInterrupt:
        log.info("The job goes on. To save and stop it: ray job stop %s", job_arguments)
    log.info("To fetch the job's models: corral pull %s", job_arguments)


def job_flags(options: Mapping[str, object]) -> list[str]:
    """Return the flags for the job's `corral train`. The rest travels in the configuration."""
    flags = []
    for keyword, value in options.items():
        option = OPTIONS[keyword]
        if not option.is_on_job_command_line:
            continue
        if option.kind is Kind.SWITCH_PAIR and not value:
            flags.append(option.negative_flag)
        elif option.is_switch:
            flags.append(option.flag)
        else:
            flags.append(f"{option.flag}={value}")
    return flags


def _resolve_job_settings(request: RunRequest, address: str) -> RunSettings:
    with tempfile.TemporaryDirectory(prefix="corral-") as scratch:
        settings = resolve_settings(request, partial(_fetch_stored_config, address, Path(scratch)))
    check_worker_options(request.options, settings.env_settings, on_cluster=True)
    checkpoints = settings.checkpoint_settings
    RunFolder(checkpoints.results_dir, checkpoints.run_id)  # Validates the run id.
    return settings


def _fetch_stored_config(address: str, scratch: Path, location: CheckpointSettings) -> Path | None:
    from corral.cluster.results import fetch_configuration  # Ray is slow to import.

    return fetch_configuration(address, location, scratch)


def _print_log(cluster: "Cluster", job_id: str, *, until_listening: bool) -> None:
    has_log = False
    for line in cluster.follow(job_id):
        has_log = True
        click.echo(printable(line.expandtabs()))
        if until_listening and line.startswith(f"[INFO] {LISTENING}"):
            return
    job = cluster.job(job_id)
    if job.status != "FAILED":
        return
    if has_log and job.driver_exit_code is not None:  # Ray's message would repeat the log.
        raise CorralError(f"The job {job_id} failed.")
    raise CorralError(f"The job {job_id} failed. {job.message}")
