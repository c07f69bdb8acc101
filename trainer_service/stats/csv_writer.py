"""Summaries as one CSV file, with a row for each scalar."""

import csv
import io
import logging
import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path

from typing_extensions import override

from trainer_service.core.files import write_atomically
from trainer_service.core.logs import Throttle
from trainer_service.core.run_stats import Summary
from trainer_service.stats.writer import StatsWriter

log = logging.getLogger(__name__)

_HEADER = ("behavior", "step", "elapsed_s", "tag", "value")


class CsvWriter(StatsWriter):
    """Appends, so the file can be read during the run. Tags are rows, since any may appear late."""

    def __init__(self, path: Path) -> None:
        self._path, self._throttle = path, Throttle()
        # After a failed write, the rows to drop and the summaries to add wait for the next one.
        self._last_steps: dict[str, int] = {}  # by behaviour: any later rows do not belong
        self._needs_rewrite, self._unwritten = False, deque[Summary]()

    @override
    def begin(self, behavior: str, step: int, settings_yaml: str) -> None:
        """Drop the rows that a killed run wrote after its checkpoint, and any half-written line."""
        self._last_steps[_as_text(behavior)], self._needs_rewrite = step, True
        self._flush()

    @override
    def write(self, summary: Summary, samples: Mapping[str, Sequence[float]]) -> None:
        self._unwritten.append(summary)
        self._flush()

    @override
    def close(self) -> None:
        if self._needs_rewrite:
            self._flush()

    def _flush(self) -> None:
        try:
            if self._needs_rewrite or not self._path.exists():
                self._rewrite()
            while self._unwritten:
                self._append(self._unwritten[0])
                self._unwritten.popleft()
            self._needs_rewrite = False
        except (OSError, csv.Error) as error:
            self._needs_rewrite = True
            if self._throttle.is_due():
                log.warning("Cannot write %s: %s.", self._path, error)

    def _rewrite(self) -> None:
        text = self._path.read_text("utf-8-sig", "replace") if self._path.exists() else ""
        if not has_own_columns(text.partition("\n")[0]):
            names = (self._path.with_stem(f"{self._path.stem}-edited-{n}") for n in count(1))
            kept_as, text = self._path.rename(next(n for n in names if not n.exists())), ""
            log.warning("%s had other columns, and is kept as %s.", self._path, kept_as.name)
        rows = (row for row in csv.reader(text.split("\n")[:-1]) if len(row) == len(_HEADER))
        last = self._last_steps
        kept = (r for r in rows if r[1].isdecimal() and int(r[1]) <= last.get(r[0], math.inf))
        write_atomically(self._path, _encode([_HEADER, *kept]))

    def _append(self, summary: Summary) -> None:
        name = _as_text(summary.behavior)
        when = name, summary.step, f"{summary.elapsed_s:.3f}"
        rows = ((*when, _as_text(tag), f"{v:.9g}") for tag, v in sorted(summary.scalars.items()))
        with self._path.open("ab") as file:
            file.write(_encode(rows))
        self._last_steps[name] = summary.step


def has_own_columns(first_line: str) -> bool:
    """Whether a file is empty or as it was written. A spreadsheet may save other separators."""
    return first_line.strip().replace('"', "") in ("", ",".join(_HEADER))


def _as_text(name: str) -> str:
    """Keep a name on one line, and keep a spreadsheet from taking it for a formula."""
    name = "".join(c if c.isprintable() else " " for c in name)
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def _encode(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
