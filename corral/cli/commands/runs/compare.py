"""`corral compare`: show stored runs side by side."""

from collections.abc import Sequence
from pathlib import Path

import click
import cloup

from corral.cli.help_layout import examples
from trainer_service.core.output.logs import printable


@cloup.command(epilog=examples("corral compare results/first results/second"))
@cloup.argument(
    "runs",
    metavar="RUN_FOLDER RUN_FOLDER...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The folders of two or more runs.",
)
def compare(runs: Sequence[Path]) -> None:
    """Show the results of several runs side by side.

    The table also lists the settings in which the runs differ.
    """
    from corral.cli.display.comparison import describe_comparison

    if len(runs) < 2:
        raise click.UsageError("Name at least two runs.")
    click.echo(printable(describe_comparison(runs)))
