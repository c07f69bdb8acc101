"""`corral submit`."""

import logging
import shlex
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from corral.cli import mlagents_flags, run_flags
from corral.credentials import given_token, keep_token
from corral.runtime.listeners import needs_tls
from corral.runtime.run import LISTENING
from trainer_service.config.run import CheckpointSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.logs import printable
from trainer_service.storage.run_folder import RunFolder
from trainer_service.transport.address import Address
from trainer_service.transport.tls import TlsIdentity
from trainer_service.transport.tokens import TokenVerifier

if TYPE_CHECKING:
    from corral.cluster.jobs import Cluster

log = logging.getLogger(__name__)

_PASSED_ON = (*run_flags.LEARNER, *run_flags.WORKERS)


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
        *run_flags.READ_HERE,
        *_PASSED_ON,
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
    """Start a job.

    Args:
        address: Of the Jobs API.
        no_wait: Leave once the learner's address is known.
        learner_resources: What its node must have.
        wait_for_node: Leave it to an autoscaler to add one.
        **values: The file and the flags of `corral train`.
    """
    with tempfile.TemporaryDirectory(prefix="corral-") as scratch:
        settings = run_flags.read_settings(values, partial(_fetch_stored, address, Path(scratch)))
    run_flags.check_worker_flags(values, settings, on_cluster=True)
    options = settings.checkpoint_settings
    RunFolder(options.results_dir, options.run_id)  # These two only check.
    listen = None if values["listen"] is None else Address.parse(values["listen"])
    if not all(values[key][0] in "/~" for key in ("tls_cert", "tls_key") if values[key]):
        raise CorralError("--tls-cert and --tls-key are not shipped. Give full paths on the node.")
    token = given_token(values["token_file"])

    from corral.cluster import jobs, submitting  # These import Ray.

    cluster = jobs.Cluster(address)
    if token is None:
        folder = submitting.results_dir(options) / options.run_id
        token, file = keep_token(f"{cluster.address} {folder}")
        log.info("The run's token is in %s, where later commands on this machine find it.", file)
    secrets = [values["token_file"]] if values["token_file"] else []
    makes_identity = needs_tls(listen, plaintext=values["plaintext"]) and not values["tls_cert"]
    submission = submitting.Submission(
        settings,
        list(_words(values)),
        TokenVerifier.for_token(token),
        TlsIdentity.generate(token) if makes_identity else None,
        learner_resources,
        wait_for_node,
        secrets,
    )
    job_id = submitting.submit(cluster, submission)
    log.info("Job: %s", job_id)
    try:
        _follow(cluster, job_id, until_listening=no_wait)
    except KeyboardInterrupt:
        log.info("The job goes on. To save and stop it: ray job stop %s", _naming(cluster, job_id))
    log.info("To fetch its models: corral pull %s", _naming(cluster, job_id))


def _fetch_stored(address: str, scratch: Path, options: CheckpointSettings) -> Path | None:
    from corral.cluster.fetching import fetch_configuration  # It imports Ray.

    return fetch_configuration(address, options, scratch)


def _words(values: run_flags.Values) -> Iterator[str]:
    for option in _PASSED_ON:
        if (value := values[str(option.name)]) is not None and value is not False:
            yield option.opts[0] + ("" if value is True else f"={value}")


def _naming(cluster: "Cluster", job_id: str) -> str:
    return shlex.join([job_id, "--address", cluster.address])


def _follow(cluster: "Cluster", job_id: str, *, until_listening: bool) -> None:
    has_log = False
    for line in cluster.follow(job_id):
        has_log = True
        click.echo(printable(line.expandtabs()))
        if until_listening and line.startswith(f"[INFO] {LISTENING}"):
            return
    if (job := cluster.job(job_id)).status == "FAILED":
        repeats_log = has_log and job.driver_exit_code is not None
        raise CorralError(f"The job {job_id} failed." + ("" if repeats_log else f" {job.message}"))
