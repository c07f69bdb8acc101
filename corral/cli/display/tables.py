"""Plain-text tables, which stay readable when they are piped or pasted."""

from collections.abc import Sequence

from trainer_service.core.scoring.confidence import LEVEL, Estimate

NUMBER = ".4g"
PERCENT = ".1%"
_COLUMN_GAP = "   "


def format_table(header: Sequence[str], rows: Sequence[Sequence[str | float]]) -> list[str]:
    """Return lines with the first column aligned left, and the others right."""
    cells = [[_format_cell(cell) for cell in row] for row in (header, *rows)]
    label_width, *value_widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = []
    for label, *values in cells:
        aligned = [value.rjust(width) for value, width in zip(values, value_widths, strict=True)]
        line = _COLUMN_GAP.join([label.ljust(label_width), *aligned])
        lines.append(line.rstrip())
    return lines


def format_estimate(estimate: Estimate, style: str = NUMBER) -> str:
    """Format a mean, and its confidence interval if the estimate has an interval."""
    mean = f"{estimate.mean:{style}}"
    if estimate.low is None:
        return mean
    return f"{mean} ({LEVEL:.0%}: {estimate.low:{style}} to {estimate.high:{style}})"


def _format_cell(cell: str | float) -> str:
    return cell if isinstance(cell, str) else f"{cell:.4g}"
