"""The table of `corral compare`. Callers must pass the text through `printable`."""

from collections.abc import Sequence
from pathlib import Path

from corral.cli.display.tables import format_table
from corral.results.comparison import ComparedRun, differing_settings, results_side_by_side
from trainer_service.runs.stored_run import StoredRun


def describe_comparison(folders: Sequence[Path]) -> str:
    runs = [StoredRun(folder) for folder in folders]
    compared = [ComparedRun.stored(run) for run in runs]
    settings = differing_settings(compared)
    results = results_side_by_side(compared)

    names = [run.name for run in runs]
    if len(set(names)) < len(names):
        names = [str(folder) for folder in folders]
    empty_cells = [""] * len(runs)
    settings_heading = "Settings that differ" if settings else "Settings that differ: none"
    rows = [(label, *values) for label, values in results.items()]
    rows.append(("", *empty_cells))
    rows.append((settings_heading, *empty_cells))
    rows += [(key, *values) for key, values in settings.items()]
    return "\n".join(format_table(("Results", *names), rows))
