"""A line chart rendered as text."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np

BLOCKS = " ▁▂▃▄▅▆▇█"
ASCII = " .#"
_LABEL_WIDTH = 10


def plot(points: Sequence[tuple[int, float]], width: int, height: int, fills: str) -> list[str]:
    """Plot values against steps, with the range of each axis labelled.

    Args:
        points: (step, value) pairs.
        width: In characters, including the labels.
        height: In lines, excluding the line of step labels.
        fills: The characters for a cell, from empty to full.
    """
    points = [point for point in points if math.isfinite(point[1])]
    if len(points) < 2:
        return []
    columns = max(2, width - _LABEL_WIDTH - 1)
    first = min(points)[0]
    last = max(points)[0]
    by_column = defaultdict(list)
    for step, value in points:
        by_column[round((step - first) * (columns - 1) / max(1, last - first))].append(value)
    filled = sorted(by_column)
    curve = np.interp(range(columns), filled, [fmean(by_column[column]) for column in filled])

    low = curve.min()
    high = curve.max()
    levels = len(fills) - 1
    bars = 1 + np.rint((curve - low) / ((high - low) or 1) * (height * levels - 1)).astype(int)
    labels = {height - 1: f"{high:.4g}", 0: f"{low:.4g}"}
    lines = [
        f"{labels.get(row, ''):>{_LABEL_WIDTH}} "
        + "".join(fills[level] for level in (bars - row * levels).clip(0, levels))
        for row in reversed(range(height))
    ]
    start = f"{first:,}"
    end = f"{last:,}"
    return [*lines, " " * (_LABEL_WIDTH + 1) + start + end.rjust(columns - len(start))]
