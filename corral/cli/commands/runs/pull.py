"""`corral pull`: download results from a learner, or through a Ray cluster's Jobs API."""

from pathlib import Path
from typing import Any

import click
import cloup

from corral.cli import target
from corral.cli.help_layout import examples
from trainer_service.core.errors import CorralError
from trainer_service.core.output.logs import printable


@cloup.command(
    epilog=examples(
        "corral pull 10.0.0.5:7600 --token-file token --output Assets/Models",
        "corral pull first --address http://10.0.0.5:8265 --all --output copy",
    )
)
@target.run_argument
@cloup.option_group(
    "Downloading",
    cloup.option(
        "--output",
        type=click.Path(file_okay=False, path_type=Path),
        default=Path(),
        metavar="FOLDER",
        help="Put the files in this folder. With --all, the folder must be new or empty.  "
        "[default: the current folder]",
    ),
    cloup.option(
        "--best", is_flag=True, help="Download a live run's best models instead of its latest."
    ),
    cloup.option("--all", "whole_run", is_flag=True, help="Download the run's whole folder."),
    cloup.option(
        "--address",
        metavar="URL",
        help="Download from this Ray cluster, even after the job has ended. RUN is then the id "
        "of the job, or the --run-id that `corral submit` was given.",
    ),
)
@target.credential_options
def pull(
    run: str, address: str | None, whole_run: bool, best: bool, output: Path, **credentials: Any
) -> None:
    """Download a run's models, or its whole folder.

    By default, this downloads each behavior's latest ONNX model from a live run.
    """
    if best and (whole_run or address):
        raise CorralError(
            "--best cannot be combined with --all or --address. "
            "The folder that --all downloads includes the best models."
        )
    if whole_run and any(output.glob("*")):
        raise CorralError(f"{output.absolute()} is not empty. Name a new folder with --output.")
    if address is None:
        with target.connect(run, credentials) as client:
            paths = client.pull(output, whole_run=whole_run, best=best)
    else:
        from corral.cluster.results import fetch_results  # Ray is slow to import.

        paths = fetch_results(address, run, output, whole_run=whole_run)
    if whole_run:
        click.echo(printable(f"{len(paths)} files in {output}"))
    else:
        click.echo(printable("\n".join(map(str, paths))))
