"""The end of a log, for an error message."""

import os
import textwrap
from pathlib import Path

_LINES, _BYTES = 12, 4096


def log_tail(path: Path) -> str:
    """Quote a log's last lines, starting on a new line, or nothing if it has none.

    Args:
        path: A file of any size, which may be missing.
    """
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _BYTES))
            lines = file.read().decode(errors="replace").strip().splitlines()[-_LINES:]
    except OSError:
        return ""
    return f"\nThe end of {path}:\n" + textwrap.indent("\n".join(lines), "    ") if lines else ""
