"""The tables that compare runs, read so that one damaged or deleted run does not spoil them."""

from collections.abc import Sequence
from typing import NamedTuple

from corral.results.comparison import ComparedRun, Rows, differing_settings, results_side_by_side
from corral.results.run_source import RunSource
from trainer_service.core.errors import CorralError


class ComparisonTables(NamedTuple):
    """Several runs' results and settings, side by side.

    Attributes:
        runs: The names of the runs that have a column.
        remarks: A sentence for each run that has no column or no curves.
    """

    runs: list[str]
    results: Rows
    settings: Rows
    remarks: list[str]


def read_tables(names: Sequence[str], sources: Sequence[RunSource]) -> ComparisonTables | None:
    """Compare the named runs, or return None if their files changed while they were read.

    Args:
        sources: The sources of those named runs that exist.
    """
    existing = {source.name for source in sources}
    remarks = [f"There is no run called {name}." for name in names if name not in existing]
    runs = {}
    for source in sources:
        try:
            runs[source.name] = _read_run(source)
        except (CorralError, OSError) as error:
            remarks.append(f"{source.name} is left out of the tables: {error}")
        try:
            source.curves()
        except (CorralError, OSError) as error:
            remarks.append(f"{source.name} has no curves: {error}")
    try:
        results, settings = _tabulate(list(runs.values()))
    except (CorralError, OSError):  # A run has just been deleted, or has replaced a checkpoint.
        return None
    return ComparisonTables(list(runs), results, settings, remarks)


def _read_run(source: RunSource) -> ComparedRun:
    folder = source.whole_folder()
    status = source.status()
    run = ComparedRun(folder, status.stats) if status.is_live else ComparedRun.stored(folder)
    _tabulate([run])  # A damaged run must fail here, and not in the tables of all runs.
    return run


def _tabulate(runs: Sequence[ComparedRun]) -> tuple[Rows, Rows]:
    return results_side_by_side(runs), differing_settings(runs)
