"""A line chart rendered as text."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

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
    points = [(step, value) for step, value in points if math.isfinite(value)]
    if len(points) < 2:
        return []
    columns = max(2, width - _LABEL_WIDTH - 1)
    curve = _resample(points, columns)

    low = curve.min()
    high = curve.max()
    shares = (curve - low) / ((high - low) or 1)
    levels_per_cell = len(fills) - 1
    # The lowest bar has one level, so that the curve has no gaps.
    bar_levels = 1 + np.rint(shares * (height * levels_per_cell - 1)).astype(int)
    labels = {height - 1: f"{high:.4g}", 0: f"{low:.4g}"}
    lines = []
    for row in reversed(range(height)):
        cell_levels = (bar_levels - row * levels_per_cell).clip(0, levels_per_cell)
        cells = "".join(fills[level] for level in cell_levels)
        lines.append(_with_label(labels.get(row, ""), cells))

    steps = [step for step, _ in points]
    first_step = f"{min(steps):,}"
    last_step = f"{max(steps):,}"
    step_axis = first_step + last_step.rjust(columns - len(first_step))
    return [*lines, _with_label("", step_axis)]


def _resample(points: Sequence[tuple[int, float]], columns: int) -> NDArray[np.float64]:
    """Return each column's mean value, [columns]. A column without points is interpolated."""
    steps = [step for step, _ in points]
    first_step = min(steps)
    span = max(1, max(steps) - first_step)
    by_column = defaultdict(list)
    for step, value in points:
        column = round((step - first_step) * (columns - 1) / span)
        by_column[column].append(value)
    filled_columns = sorted(by_column)
    means = [fmean(by_column[column]) for column in filled_columns]
    return np.interp(range(columns), filled_columns, means)


def _with_label(label: str, text: str) -> str:
    return f"{label:>{_LABEL_WIDTH}} {text}"
