"""Summaries as one CSV file, with a row for each scalar."""

import csv
import io
import logging
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from typing_extensions import override

from trainer_service.core.files import write_atomically
from trainer_service.core.run_stats import Summary
from trainer_service.core.throttle import Throttle
from trainer_service.stats.writer import StatsWriter

log = logging.getLogger(__name__)

_HEADER = ("behavior", "step", "elapsed_s", "tag", "value")


class TableWriter(StatsWriter):
    """Appends, so it can be read during the run. Tags may appear at any time, hence the shape."""

    def __init__(self, path: Path) -> None:
        """Open nothing until a behaviour appears.

        Args:
            path: `stats.csv`.
        """
        self._path, self._lock, self._throttle = path, threading.Lock(), Throttle()

    @override
    def begin(self, behavior: str, step: int, settings_yaml: str) -> None:
        """Drop what a killed run wrote after its checkpoint, and any line that it left torn."""
        name = _as_text(behavior)
        with self._lock:
            try:
                self._path.touch()
                whole_lines = self._path.read_text("utf-8-sig", "replace").split("\n")[:-1]
                rows = (row for row in csv.reader(whole_lines) if len(row) == len(_HEADER))
                kept = (r for r in rows if r[1].isdecimal() and (r[0] != name or int(r[1]) <= step))
                write_atomically(self._path, _encode([_HEADER, *kept]))
            except (OSError, csv.Error) as error:
                self._warn(error)

    @override
    def write(self, summary: Summary, samples: Mapping[str, Sequence[float]]) -> None:
        when = _as_text(summary.behavior), summary.step, f"{summary.elapsed_s:.3f}"
        rows = _encode((*when, _as_text(t), f"{v:.9g}") for t, v in sorted(summary.scalars.items()))
        with self._lock:
            try:
                with self._path.open("ab") as file:
                    file.write(rows)
            except OSError as error:
                self._warn(error)

    def _warn(self, error: Exception) -> None:
        if self._throttle.admits():
            log.warning("Cannot write %s: %s.", self._path, error)


def _as_text(name: str) -> str:
    """Keep a name on one line, and keep a spreadsheet from taking it for a formula."""
    name = "".join(c if c.isprintable() else " " for c in name)
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def _encode(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
