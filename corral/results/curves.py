"""A run's scalars over time, from its record or from summaries, and thinning them for a chart."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from corral.results.edited_csv import read_edited_rows
from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.output.formulas import unescape_formulas
from trainer_service.core.stats.run_stats import Summary
from trainer_service.stats.csv_writer import HEADER

_NAME = pa.dictionary(pa.int32(), pa.string())
_COLUMNS = {
    "behavior": _NAME,
    "step": pa.float64(),
    "elapsed_s": pa.float64(),
    "tag": _NAME,
    "value": pa.float64(),
}
_BYTES_PER_PASS = 32 << 20
_BYTES_COMPARED = 4096


class NoCurvesError(CorralError):
    """A file is no table of curves, in any form that a spreadsheet saves."""


class Curve(NamedTuple):
    """One tag's points, [P] each, in the order of their steps."""

    steps: Array
    seconds: Array
    values: Array

    def smoothed(self, share: float) -> "Curve":
        """Average each value with those before it, over this share of all the points."""
        width = max(1, round(share * len(self.values)))
        sums = np.r_[0, self.values.cumsum()]
        ends = np.arange(1, len(sums))
        starts = (ends - width).clip(min=0)
        means = (sums[ends] - sums[starts]) / (ends - starts)
        return self if width == 1 else self._replace(values=means)

    def thinned(self, points: int) -> "Curve":
        """Keep about so many points: the ends, and each stretch's lowest and highest."""
        if (count := len(self.values)) <= points:
            return self
        width = -(-count // (points // 2))
        stretches = np.pad(self.values, (0, -count % width), "edge").reshape(-1, width)
        starts = np.arange(0, count, width)
        kept = np.unique(
            np.r_[0, starts + stretches.argmin(1), starts + stretches.argmax(1), count - 1]
        )
        return Curve(*(column[kept] for column in self))


class Curves:
    """Curves by behaviour and tag.

    Attributes:
        by_key: Replaced as a whole, so that another thread may read it.
    """

    def __init__(self, only_tags: Collection[str] | None = None) -> None:
        self.by_key: dict[tuple[str, str], Curve] = {}
        self._only_tags = only_tags
        self._offset = 0
        self._last_read = b""
        self._edited_ns: int | None = None

    def add_summaries(self, summaries: Iterable[Summary]) -> None:
        rows = defaultdict(list)
        for summary in summaries:
            for tag, value in summary.scalars.items():
                rows[summary.behavior, tag].append((summary.step, summary.elapsed_s, value))
        self._extend({key: Curve(*np.array(points).T) for key, points in rows.items()})

    def read_new_rows(self, path: Path) -> None:
        """Read what has been added to a CSV file of curves, or all of it if it was replaced.

        Raises:
            CorralError: The file cannot be read, or has no curves.
        """
        try:
            if path.stat().st_mtime_ns == self._edited_ns:
                return
            with path.open("rb") as file:
                file.seek(self._offset - len(self._last_read))
                if not self._last_read or file.read(len(self._last_read)) != self._last_read:
                    file.seek(0)
                    if file.readline() != HEADER:
                        self._read_edited(path)
                        return
                    self.by_key = {}
                    self._offset = file.tell()
                    self._last_read = b""
                # A last line without its end is still being written.
                while length := (data := file.read(_BYTES_PER_PASS)).rfind(b"\n") + 1:
                    self._extend(self._parse(pa.py_buffer(data)[:length]))
                    self._last_read = data[max(0, length - _BYTES_COMPARED) : length]
                    self._offset = file.seek(self._offset + length)
                if data and path.suffix == ".csv":  # A spreadsheet may leave the last end out.
                    self._read_edited(path)
        except FileNotFoundError:
            self.by_key = {}
            self._last_read = b""
        except OSError as error:
            raise CorralError(f"Cannot read {path}: {error.strerror}.") from None
        except pa.ArrowInvalid:
            self._read_edited(path)

    def _read_edited(self, path: Path) -> None:
        """Read a whole file that a spreadsheet has saved."""
        self._offset = 0
        self._last_read = b""
        modified_ns = path.stat().st_mtime_ns
        rows = defaultdict(list)
        for behavior, tag, point in read_edited_rows(path):
            if self._only_tags is None or unescape_formulas(tag) in self._only_tags:
                rows[unescape_formulas(behavior), unescape_formulas(tag)].append(point)
        if not rows and self._only_tags is None:
            raise NoCurvesError(f"{path} is damaged: it has no rows of {', '.join(_COLUMNS)}.")
        self.by_key = {}
        self._extend({key: Curve(*np.array(points).T) for key, points in rows.items()})
        self._edited_ns = modified_ns

    def _parse(self, lines: "pa.Buffer") -> dict[tuple[str, str], Curve]:
        table = pyarrow.csv.read_csv(
            lines,
            pyarrow.csv.ReadOptions(column_names=list(_COLUMNS)),
            convert_options=pyarrow.csv.ConvertOptions(column_types=_COLUMNS),
        )
        if not table.num_rows:
            return {}
        behaviors, tags = (table[name].combine_chunks() for name in ("behavior", "tag"))
        tag_names = tags.dictionary.to_pylist()
        columns = [table[name].to_numpy() for name in ("step", "elapsed_s", "value")]
        keys = behaviors.indices.to_numpy() * len(tag_names) + tags.indices.to_numpy()
        is_kept = np.isfinite(sum(columns))
        is_kept &= np.array([bool(name) for name in tag_names])[tags.indices.to_numpy()]  # totals
        if self._only_tags is not None:
            is_kept &= np.isin(tag_names, list(self._only_tags))[tags.indices.to_numpy()]
        kept = np.flatnonzero(is_kept)
        kept = kept[np.argsort(keys[kept], kind="stable")]
        found, starts = np.unique(keys[kept], return_index=True)
        curves = {}
        for key, rows in zip(found.tolist(), np.split(kept, starts[1:]), strict=False):
            behavior, tag = divmod(key, len(tag_names))
            names = behaviors.dictionary[behavior].as_py(), tag_names[tag]
            curves[unescape_formulas(names[0]), unescape_formulas(names[1])] = Curve(
                *(c[rows] for c in columns)
            )
        return curves

    def _extend(self, added: dict[tuple[str, str], Curve]) -> None:
        for key in added.keys() & self.by_key.keys():
            added[key] = Curve(*map(np.concatenate, zip(self.by_key[key], added[key], strict=True)))
        for key, curve in added.items():
            if (np.diff(curve.steps) < 0).any():  # A spreadsheet has sorted the rows.
                order = curve.steps.argsort(kind="stable")
                added[key] = Curve(*(column[order] for column in curve))
        if added:
            self.by_key = self.by_key | added
