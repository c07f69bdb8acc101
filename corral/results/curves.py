"""A run's scalars over time, from its record or from summaries, and thinning them for a chart."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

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
_BYTES_COMPARED = 4096  # of what was read last, to notice a file that has been replaced


class NoCurvesError(CorralError):
    """A file is not a table of curves, not even in a form that a spreadsheet saves."""


class Curve(NamedTuple):
    """One tag's points, [P] each, in the order of their steps."""

    steps: Array
    seconds: Array
    values: Array

    @classmethod
    def of_points(cls, points: Sequence[tuple[float, float, float]]) -> "Curve":
        """Build a curve from points that each have a step, the seconds and a value."""
        steps, seconds, values = np.array(points).T
        return cls(steps, seconds, values)

    @classmethod
    def joined(cls, *parts: "Curve") -> "Curve":
        return cls(
            np.concatenate([part.steps for part in parts]),
            np.concatenate([part.seconds for part in parts]),
            np.concatenate([part.values for part in parts]),
        )

    def select(self, points: Array) -> "Curve":
        """Pick points by their indices or by a mask."""
        return Curve(self.steps[points], self.seconds[points], self.values[points])

    def smoothed(self, share: float) -> "Curve":
        """Average each value with those before it, over this share of all the points."""
        width = max(1, round(share * len(self.values)))
        if width == 1:
            return self
        sums = np.r_[0, self.values.cumsum()]
        ends = np.arange(1, len(sums))
        starts = (ends - width).clip(min=0)
        return self._replace(values=(sums[ends] - sums[starts]) / (ends - starts))

    def thinned(self, points: int) -> "Curve":
        """Keep about so many points: the ends, and each stretch's lowest and highest."""
        count = len(self.values)
        if count <= points:
            return self
        width = math.ceil(count / (points // 2))
        padding = -count % width
        stretches = np.pad(self.values, (0, padding), "edge").reshape(-1, width)
        starts = np.arange(0, count, width)
        lowest = starts + stretches.argmin(axis=1)
        highest = starts + stretches.argmax(axis=1)
        return self.select(np.unique(np.r_[0, lowest, highest, count - 1]))


class Curves:
    """Curves by behaviour and tag.

    Attributes:
        by_key: The curves. This is replaced as a whole, so that another thread may read it.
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
        self._extend({key: Curve.of_points(points) for key, points in rows.items()})

    def read_new_rows(self, path: Path) -> None:
        """Read what has been added to a CSV file of curves, or all of it if it was replaced.

        Raises:
            CorralError: The file cannot be read, or has no curves.
        """
        try:
            if path.stat().st_mtime_ns == self._edited_ns:
                return
            with path.open("rb") as file:
                if not self._continues_last_read(file):
                    file.seek(0)
                    if file.readline() != HEADER:
                        self._read_edited(path)
                        return
                    self.by_key = {}
                    self._offset = file.tell()
                    self._last_read = b""
                has_unended_line = self._read_whole_lines(file)
                # corral is still writing such a line, but a spreadsheet may leave the end out.
                if has_unended_line and path.suffix == ".csv":
                    self._read_edited(path)
        except FileNotFoundError:
            self.by_key = {}
            self._last_read = b""
        except OSError as error:
            raise CorralError(f"Cannot read {path}: {error.strerror}.") from None
        except pa.ArrowInvalid:
            self._read_edited(path)

    def _continues_last_read(self, file: BinaryIO) -> bool:
        """Whether the file still has the bytes that were read last. If so, it is now past them."""
        if not self._last_read:
            return False
        file.seek(self._offset - len(self._last_read))
        return file.read(len(self._last_read)) == self._last_read

    def _read_whole_lines(self, file: BinaryIO) -> bool:
        """Add the file's remaining lines, and return whether a last line without an end is left."""
        while True:
            data = file.read(_BYTES_PER_PASS)
            length = data.rfind(b"\n") + 1
            if length == 0:
                return bool(data)
            self._extend(self._parse(pa.py_buffer(data)[:length]))
            self._last_read = data[max(0, length - _BYTES_COMPARED) : length]
            self._offset = file.seek(self._offset + length)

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
        self._extend({key: Curve.of_points(points) for key, points in rows.items()})
        self._edited_ns = modified_ns

    def _parse(self, lines: "pa.Buffer") -> dict[tuple[str, str], Curve]:
        table = pyarrow.csv.read_csv(
            lines,
            pyarrow.csv.ReadOptions(column_names=list(_COLUMNS)),
            convert_options=pyarrow.csv.ConvertOptions(column_types=_COLUMNS),
        )
        if not table.num_rows:
            return {}
        # Both columns are dictionary-encoded: a list of names, and an index into it for each row.
        behaviors = table["behavior"].combine_chunks()
        tags = table["tag"].combine_chunks()
        behavior_names = behaviors.dictionary.to_pylist()
        tag_names = tags.dictionary.to_pylist()
        tag_indices = tags.indices.to_numpy()
        points = Curve(
            table["step"].to_numpy(), table["elapsed_s"].to_numpy(), table["value"].to_numpy()
        )

        is_finite = np.isfinite(points.steps + points.seconds + points.values)
        is_tag_wanted = np.array([self._wants(name) for name in tag_names])
        kept = np.flatnonzero(is_finite & is_tag_wanted[tag_indices])

        # One number for each pair of a behaviour and a tag lets NumPy group the rows.
        keys = behaviors.indices.to_numpy() * len(tag_names) + tag_indices
        kept = kept[np.argsort(keys[kept], kind="stable")]
        distinct_keys, starts = np.unique(keys[kept], return_index=True)
        curves = {}
        for key, rows in zip(distinct_keys.tolist(), np.split(kept, starts[1:]), strict=False):
            behavior_index, tag_index = divmod(key, len(tag_names))
            behavior = unescape_formulas(behavior_names[behavior_index])
            tag = unescape_formulas(tag_names[tag_index])
            curves[behavior, tag] = points.select(rows)
        return curves

    def _wants(self, tag: str) -> bool:
        """Whether to keep a tag's rows. A row without a tag holds a spreadsheet's totals."""
        return bool(tag) and (self._only_tags is None or tag in self._only_tags)

    def _extend(self, added: dict[tuple[str, str], Curve]) -> None:
        for key in added.keys() & self.by_key.keys():
            added[key] = Curve.joined(self.by_key[key], added[key])
        for key, curve in added.items():
            if (np.diff(curve.steps) < 0).any():  # A spreadsheet has sorted the rows.
                added[key] = curve.select(curve.steps.argsort(kind="stable"))
        if added:
            self.by_key = self.by_key | added
