"""Reading a `stats.csv` that a spreadsheet has saved. A run of 0.2.0 has no other record."""

import csv
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trainer_service.stats.csv_writer import COLUMNS

_DELIMITERS = ",;\t|"
_GROUPED = re.compile(r"\d{1,3}([,.'\s]\d{3})+")  # a whole number with thousands separators

_Point = tuple[float, float, float]  # the step, the seconds and the value


def read_edited_rows(path: Path) -> Iterator[tuple[str, str, _Point]]:
    """Yield the behaviour, the tag and the point of each row. A row with a bad cell is skipped."""
    lines = iter(path.read_text("utf-8-sig", "replace").splitlines())
    for line in lines:  # There may be a title above the header.
        for delimiter in _DELIMITERS:
            header = [cell.strip(' "').lower() for cell in line.split(delimiter)]
            if set(COLUMNS) <= set(header):
                yield from _read_rows(lines, delimiter, [header.index(name) for name in COLUMNS])
                return


def _read_rows(
    lines: Iterator[str], delimiter: str, columns: list[int]
) -> Iterator[tuple[str, str, _Point]]:
    for line in lines:
        with suppress(ValueError, IndexError, csv.Error):
            row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            behavior, step, elapsed_s, tag, value = (row[index].strip() for index in columns)
            if _GROUPED.fullmatch(step):  # A step is whole, so its separators are of thousands.
                step = re.sub(r"\D", "", step)
            point = (
                _number(step, delimiter),
                _number(elapsed_s, delimiter),
                _number(value, delimiter),
            )
            if tag and math.isfinite(sum(point)):
                yield behavior, tag, point


def _number(text: str, delimiter: str) -> float:
    """Parse a number in any country's format.

    Whichever of a point and a comma comes last is the decimal mark. A lone comma is one too,
    except where it separates thousands in a file whose delimiter is the comma.
    """
    text = re.sub(r"['\s]", "", text).replace("\N{MINUS SIGN}", "-")
    is_grouped = delimiter == "," and _GROUPED.fullmatch(text.removeprefix("-"))
    if text.rfind(",") > text.rfind(".") and not is_grouped:
        return float(text.replace(".", "").replace(",", "."))
    return float(text.replace(",", ""))
