"""`corral submit`: start a run as a job on a Ray cluster, and follow its log."""

from typing import Any

import click
import cloup

from corral.cli import mlagents_flags, run_flags
from corral.cli.help_layout import examples

_JOB = cloup.OptionGroup("The job")


@click.command(
    cls=mlagents_flags.Command,
    params=[
        run_flags.CONFIG,
        cloup.Option(
            ["--address"],
            required=True,
            metavar="URL",
            help="The address of the cluster's job server, such as http://HEAD:8265.",
            group=_JOB,
        ),
        cloup.Option(
            ["--no-wait"],
            is_flag=True,
            help="Return once the learner is up, instead of following the job's log to its end.",
            group=_JOB,
        ),
        cloup.Option(
            ["--learner-resource", "learner_resources"],
            multiple=True,
            metavar="NAME",
            help="Put the learner on a node with this Ray resource, such as node:10.0.0.5.",
            group=_JOB,
        ),
        cloup.Option(
            ["--wait-for-node"],
            is_flag=True,
            help="Submit the job even if no node suits the learner yet.",
            group=_JOB,
        ),
        *run_flags.flags_of("submit"),
    ],
    short_help="Train on a Ray cluster, as a job.",
    help="Send CONFIG, its demonstrations and the build to a Ray cluster, train there, and follow "
    "the job's log. --results-dir, --tls-cert and --tls-key are paths on the learner's node.",
    epilog=examples(
        "corral submit --address http://head:8265 --env Builds/Game --num-envs 64",
        "corral submit --address http://head:8265 --run-id first --resume --no-wait",
    ),
)
def submit(
    address: str,
    no_wait: bool,
    learner_resources: tuple[str, ...],
    wait_for_node: bool,
    **values: Any,
) -> None:
    from corral.cli.job import follow_job, submit_job  # Deferred, so that `--help` is instant.

    request = run_flags.read_request(**values)
    cluster, job_id = submit_job(request, address, learner_resources, wait_for_node=wait_for_node)
    follow_job(cluster, job_id, until_listening=no_wait)
