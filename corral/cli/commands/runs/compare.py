"""`corral compare`: show stored runs side by side."""

from collections.abc import Sequence
from pathlib import Path

import click

from corral.cli.display.tables import format_table
from corral.results.comparison import ComparedRun, differing_settings, results_side_by_side
from trainer_service.core.output.logs import printable
from trainer_service.runs.stored_run import StoredRun


@click.command(
    short_help="Show runs side by side.",
    help="Show the results of several runs side by side, and the settings in which they differ.",
)
@click.argument(
    "runs",
    metavar="RUN_FOLDER RUN_FOLDER...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
def compare(runs: Sequence[Path]) -> None:
    if len(runs) < 2:
        raise click.UsageError("Name at least two runs.")
    folders = list(map(StoredRun, runs))
    compared = list(map(ComparedRun.stored, folders))
    settings = differing_settings(compared)
    results = results_side_by_side(compared)
    names = [folder.name for folder in folders]
    names = names if len(set(names)) == len(names) else list(map(str, runs))
    rows = [
        *((label, *values) for label, values in results.items()),
        ("", *[""] * len(runs)),
        ("Settings that differ" + ("" if settings else ": none"), *[""] * len(runs)),
        *((key, *values) for key, values in settings.items()),
    ]
    click.echo(printable("\n".join(format_table(("Results", *names), rows))))
