"""Finding the runs in some results folders and at some addresses."""

import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from corral.results.run_source import Connect, RunSource
from trainer_service.core.output.logs import printable
from trainer_service.runs.stored_run import find_runs

_RUNS_WITH_CURVES = 12  # Other runs' curves are freed, and read again when they are next opened.


class RunCatalog:
    """Keeps a `RunSource` for each run. Its methods block, and may be called from any thread.

    Attributes:
        locations: Results folders, which need not exist yet, single runs, and addresses.
    """

    def __init__(self, locations: Sequence[str | Path], connect: Connect) -> None:
        self.locations = locations
        self._connect = connect
        self._lock = threading.Lock()
        self._sources: dict[str, RunSource] = {}
        self._opened: dict[str, RunSource] = {}  # the least recently opened first

    def scan(self) -> list[RunSource]:
        """Look for runs again, and return a source for each. A known run keeps its source."""
        found = dict(self._find_all())
        with self._lock:
            known = self._sources
            self._sources = {
                name: known.get(name) or RunSource(name, location, self._connect)
                for name, location in found.items()
            }
            return list(self._sources.values())

    def open(self, name: str) -> RunSource | None:
        """Look a run up by the name that `scan` gives it. The name is never used as a path."""
        if name not in self._sources:
            self.scan()
        with self._lock:
            source = self._sources.get(name)
            if source is None:
                return None
            self._opened.pop(name, None)
            self._opened[name] = source
            if len(self._opened) > _RUNS_WITH_CURVES:
                oldest = next(iter(self._opened))
                self._opened.pop(oldest).forget_curves()
            return source

    def _find_all(self) -> Iterator[tuple[str, str | Path]]:
        """Yield each run's name and location. With several folders, a run's name is its path."""
        has_one_folder = sum(isinstance(each, Path) for each in self.locations) == 1
        for location in self.locations:
            if isinstance(location, str):
                yield location, location
                continue
            for run in find_runs(location):
                if not has_one_folder:
                    name = run.as_posix()
                elif run == location:
                    name = run.resolve().name
                else:
                    name = run.relative_to(location).as_posix()
                yield printable(name), run
