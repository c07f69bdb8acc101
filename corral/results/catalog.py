"""Finding the runs in some results folders and at some addresses."""

import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from corral.results.run_source import Connect, RunSource
from trainer_service.core.output.logs import printable
from trainer_service.runs.stored_run import find_runs

_RUNS_WITH_CURVES = 12  # The others' are read again when they are next opened.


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
        self._opened: dict[str, RunSource] = {}  # least recently first

    def scan(self) -> list[RunSource]:
        found = dict(self._find_all())
        with self._lock:
            known = self._sources
            self._sources = {
                n: known.get(n) or RunSource(n, at, self._connect) for n, at in found.items()
            }
            return list(self._sources.values())

    def open(self, name: str) -> RunSource | None:
        """Look a run up by the name that `scan` gives it. The name is never used as a path."""
        if name not in self._sources:
            self.scan()
        with self._lock:
            if (source := self._sources.get(name)) is not None:
                self._opened.pop(name, None)
                self._opened[name] = source
                if len(self._opened) > _RUNS_WITH_CURVES:
                    self._opened.pop(next(iter(self._opened))).forget_curves()
            return source

    def _find_all(self) -> Iterator[tuple[str, str | Path]]:
        has_one_folder = sum(isinstance(each, Path) for each in self.locations) == 1
        for location in self.locations:
            if isinstance(location, str):
                yield location, location
                continue
            for run in find_runs(location):
                short = (
                    run.relative_to(location).as_posix() if run != location else run.resolve().name
                )
                yield printable(short if has_one_folder else run.as_posix()), run
