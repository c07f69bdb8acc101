"""Plain-text tables, which survive a pipe and a paste."""

from collections.abc import Sequence


def format_table(header: Sequence[str], rows: Sequence[Sequence[str | float]]) -> list[str]:
    """Return lines with the first column aligned left, and the others right."""
    cells = [[c if isinstance(c, str) else f"{c:.4g}" for c in row] for row in (header, *rows)]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    return [
        "   ".join([name.ljust(first), *map(str.rjust, rest, others)]).rstrip()
        for name, *rest in cells
    ]
