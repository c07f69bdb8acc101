"""A log file that another process writes: capping, rotating and quoting it."""

import os
import textwrap
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

MAX_BYTES = 10 << 20
BACKUPS = 3
_QUOTED_LINES, _QUOTED_BYTES = 12, 4096
_PROBE_BYTES = 64


class LogFile:
    """A log that need not exist. No method raises, since a log problem must not end a run."""

    def __init__(self, path: Path) -> None:
        self.path, self._earlier = path, path.with_stem(f"{path.stem}-earlier")

    def trim(self) -> None:
        """Empty the log if it exceeds `MAX_BYTES`, and keep its tail in the `-earlier` file."""
        with suppress(OSError):
            if self._exceeds_limit():
                tail = _read_tail(self.path, MAX_BYTES)
                os.truncate(self.path, 0)
                self._earlier.write_bytes(tail)

    def rotate(self) -> None:
        """Move the log to `-prev-1` before a new process starts, and renumber older backups."""
        backups = [self.path.with_stem(f"{self.path.stem}-prev-{n + 1}") for n in range(BACKUPS)]
        with suppress(OSError):
            if content := self._tail(MAX_BYTES):
                for newer, older in reversed(list(pairwise(backups))):
                    if newer.exists():
                        newer.replace(older)
                backups[0].write_bytes(content)
            self._earlier.unlink(missing_ok=True)
            self.path.unlink(missing_ok=True)

    def quote(self) -> str:
        """Return the log's last lines for an error message, after a newline, or an empty string."""
        lines = self._tail(_QUOTED_BYTES).decode(errors="replace").strip().splitlines()
        text = textwrap.indent("\n".join(lines[-_QUOTED_LINES:]), "    ")
        return f"\nThe end of {self.path}:\n{text}" if lines else ""

    def _exceeds_limit(self) -> bool:
        """After a truncation, a writer that does not append leaves zeros, which do not count."""
        with self.path.open("rb") as file:
            excess = file.seek(0, os.SEEK_END) - MAX_BYTES
            file.seek(max(0, excess - _PROBE_BYTES))
            return excess > 0 and any(file.read(min(excess, _PROBE_BYTES)))

    def _tail(self, size: int) -> bytes:
        return (_read_tail(self._earlier, size) + _read_tail(self.path, size))[-size:]


def _read_tail(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            return file.read(size).lstrip(b"\0")
    except OSError:
        return b""
