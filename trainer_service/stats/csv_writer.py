"""A run's curves as CSV, with a row for each scalar. Tags are rows, since any may appear late.

The rows go to the run's own record, from which they are copied to `stats.csv`. People open that
file in spreadsheets and save it again, so nothing depends on `stats.csv`, and edits are kept.
"""

import csv
import io
import logging
import math
import re
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

from typing_extensions import override

from trainer_service.core.output.files import move, write_atomically
from trainer_service.core.output.formulas import escape_formulas
from trainer_service.core.output.logs import Throttle
from trainer_service.core.stats.run_stats import Summary
from trainer_service.stats.writer import StatsWriter

log = logging.getLogger(__name__)

COLUMNS = ("behavior", "step", "elapsed_s", "tag", "value")
HEADER = f"{','.join(COLUMNS)}\n".encode()

_NAME = rb'(?:[^",\n]*|"(?:[^"\n]|"")*")'
_VALUE = rb"(?:[-+.\de]+|nan|-?inf)"
_ROW = re.compile(rb"(?P<behavior>%b),(?P<step>\d+),\d+\.\d{3},%b,%b\n" % (_NAME, _NAME, _VALUE))


class _Stamp(NamedTuple):
    """Tells whether a file has changed."""

    size: int
    modified_ns: int


class CsvWriter(StatsWriter):
    """Appends, so that both files can be read during the run. A failed write waits for the next."""

    def __init__(
        self, record: Path, table: Path, summaries: Callable[[], Iterable[Summary]] = tuple
    ) -> None:
        """Name the files without touching the disk.

        Args:
            table: `stats.csv`.
            summaries: Returns the summaries so far, in case both files are lost or edited.
        """
        self._record = record
        self._table = table
        self._summaries = summaries
        self._throttle = Throttle()
        self._unwritten: deque[Summary] = deque()
        self._limits: dict[bytes, int] = {}  # by behaviour: its later rows are to be dropped
        self._last_steps: dict[bytes, int] = {}
        self._length: int | None = None  # of the record, once it has been read
        self._table_stamp: _Stamp | None = None  # as the table was last written
        self._is_table_outdated = False

    def drop_rows_after(self, steps: Mapping[str, int]) -> None:
        """Drop the rows that a killed run wrote after each behaviour's checkpoint."""
        self._limits |= {_cell(name): step for name, step in steps.items()}
        self.flush()

    @override
    def begin(self, behavior: str, step: int, settings_yaml: str) -> None:
        self.drop_rows_after({behavior: step})

    @override
    def write(self, summary: Summary, samples: Mapping[str, Sequence[float]]) -> None:
        self._unwritten.append(summary)
        self.flush()

    @override
    def close(self) -> None:
        if self._unwritten or self._length is not None:
            self.flush()

    def flush(self) -> None:
        """Bring both files up to date, and put back either file if it has been deleted."""
        try:
            self._update_record()
            self._update_table()
        except OSError as error:
            if self._throttle.is_due():
                log.warning("Cannot write %s: %s.", self._table, error)

    def _update_record(self) -> None:
        has_later_rows = any(
            self._last_steps.get(behavior, 0) > limit for behavior, limit in self._limits.items()
        )
        if self._length is None or has_later_rows or not self._record.exists():
            self._rewrite_record()
        self._limits.clear()
        assert self._length is not None
        while self._unwritten:
            summary = self._unwritten[0]
            with self._record.open("r+b") as file:
                file.seek(self._length)
                file.truncate()  # A full disk may have left half a row.
                length = self._length + file.write(_encode_summary(summary))
            self._length = length
            self._last_steps[_cell(summary.behavior)] = summary.step
            self._unwritten.popleft()

    def _rewrite_record(self) -> None:
        table = self._table.read_bytes() if self._table.exists() else b""
        has_record = self._record.exists()
        if has_record:
            old = self._record.read_bytes()
        elif table.startswith(HEADER) and not _ROW.sub(b"", table.removeprefix(HEADER)):
            old = table  # A run of an earlier release, or a downloaded run, has only the table.
        else:
            unwritten = {(each.behavior, each.step) for each in self._unwritten}
            written = (
                each for each in self._summaries() if (each.behavior, each.step) not in unwritten
            )
            old = HEADER + b"".join(map(_encode_summary, written))
        if table and old.startswith(table):
            self._table_stamp = _stamp(self._table)

        kept = [HEADER]
        self._last_steps = {}
        for row in filter(None, map(_ROW.fullmatch, old.splitlines(keepends=True))):
            behavior = row["behavior"]
            step = int(row["step"])
            if step <= self._limits.get(behavior, math.inf):
                kept.append(row[0])
                self._last_steps[behavior] = step
        new = b"".join(kept)
        if new != old or not has_record:
            write_atomically(self._record, new)
        if not new.startswith(table):
            self._is_table_outdated = True
        self._length = len(new)

    def _update_table(self) -> None:
        stamp = _stamp(self._table)
        is_touched = stamp is not None and stamp != self._table_stamp
        if is_touched and not self._record.read_bytes().startswith(self._table.read_bytes()):
            names = (self._table.with_stem(f"{self._table.stem}-edited-{n}") for n in count(1))
            kept_as = move(self._table, next(name for name in names if not name.exists()))
            log.warning("%s has been edited, and is kept as %s.", self._table, kept_as.name)
            stamp = None
        try:
            if stamp is None or self._is_table_outdated:
                write_atomically(self._table, self._record.read_bytes())
                self._is_table_outdated = False
            elif stamp.size != self._length:
                with self._record.open("rb") as record, self._table.open("ab") as table:
                    record.seek(stamp.size)
                    shutil.copyfileobj(record, table)
        finally:
            self._table_stamp = _stamp(self._table)


def _stamp(path: Path) -> _Stamp | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return _Stamp(status.st_size, status.st_mtime_ns)


def _encode_summary(summary: Summary) -> bytes:
    behavior = _as_text(summary.behavior)
    elapsed_s = f"{summary.elapsed_s:.3f}"
    return _encode(
        (behavior, summary.step, elapsed_s, _as_text(tag), f"{value:.9g}")
        for tag, value in sorted(summary.scalars.items())
    )


def _cell(behavior: str) -> bytes:
    return _encode([[_as_text(behavior)]]).removesuffix(b"\n")


def _as_text(name: str) -> str:
    """Keep a name on one line, and keep a spreadsheet from taking it for a formula."""
    name = "".join(c if c.isprintable() else " " for c in name)
    return escape_formulas(name)


def _encode(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
