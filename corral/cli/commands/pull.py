"""`corral pull`."""

from pathlib import Path
from typing import Any

import click

from corral.cli import target
from trainer_service.core.errors import CorralError
from trainer_service.core.logs import printable


@click.command(
    params=target.parameters(),
    short_help="Download a run's models, or its whole folder.",
    help=f"Download an ONNX model of each behavior. {target.RUN_HELP} With --address it is the id "
    "of a submitted job or of its run, which may have ended.",
)
@click.option("--address", metavar="URL", help="The Ray cluster to which the job was submitted.")
@click.option("--all", "whole_run", is_flag=True, help="Download the run's whole folder.")
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default=Path(),
    metavar="FOLDER",
    help="Where to; with --all, a new or empty folder.  [default: here]",
)
def pull(run: str, address: str | None, whole_run: bool, output: Path, **credentials: Any) -> None:
    """Fetch results, from the learner or else through Ray.

    Args:
        run: An address, a folder or an id.
        address: Of a cluster's Jobs API.
        whole_run: Not only the models.
        output: The folder to write to.
        **credentials: How to get in.
    """
    if whole_run and any(output.glob("*")):
        raise CorralError(f"{output.absolute()} is not empty. Name a new folder with --output.")
    if address is None:
        with target.connect(run, credentials) as client:
            paths = client.pull(output, whole_run=whole_run)
    else:
        from corral.cluster.fetching import fetch_results  # It imports Ray.

        paths = fetch_results(address, run, output, whole_run=whole_run)
    lines = [f"{len(paths)} files in {output}"] if whole_run else map(str, paths)
    click.echo(printable("\n".join(lines)))
