"""`corral pull`: download results from a learner, or through a Ray cluster's Jobs API."""

from pathlib import Path
from typing import Any

import click

from corral.cli import target
from trainer_service.core.errors import CorralError
from trainer_service.core.output.logs import printable


@click.command(
    params=target.parameters(),
    short_help="Download a run's models, or its whole folder.",
    help=f"Download an ONNX model of each behavior. {target.RUN_HELP} With --address it is the id "
    "of a submitted job or of its run, which may have ended.",
)
@click.option("--address", metavar="URL", help="The Ray cluster to which the job was submitted.")
@click.option("--all", "whole_run", is_flag=True, help="Download the run's whole folder.")
@click.option("--best", is_flag=True, help="Download a live run's best models instead of its last.")
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default=Path(),
    metavar="FOLDER",
    help="Where to; with --all, a new or empty folder.  [default: here]",
)
def pull(
    run: str, address: str | None, whole_run: bool, best: bool, output: Path, **credentials: Any
) -> None:
    if best and (whole_run or address):
        raise CorralError(
            "--best goes with neither --all nor --address. --all brings the best too."
        )
    if whole_run and any(output.glob("*")):
        raise CorralError(f"{output.absolute()} is not empty. Name a new folder with --output.")
    if address is None:
        with target.connect(run, credentials) as client:
            paths = client.pull(output, whole_run=whole_run, best=best)
    else:
        from corral.cluster.results import fetch_results  # Ray is slow to import.

        paths = fetch_results(address, run, output, whole_run=whole_run)
    lines = [f"{len(paths)} files in {output}"] if whole_run else map(str, paths)
    click.echo(printable("\n".join(lines)))
