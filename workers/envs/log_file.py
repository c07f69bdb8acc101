"""A log that another process writes: capping it, keeping it over a restart, and quoting it."""

import os
import textwrap
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

MAX_BYTES = 10 << 20
KEPT_LIVES = 3
_QUOTED_LINES, _QUOTED_BYTES = 12, 4096
_BLOCK_BYTES = 512  # the unit of st_blocks


class LogFile:
    """Raises nothing, since no trouble with a log is worth a run.

    Attributes:
        path: What the process writes to.
    """

    def __init__(self, path: Path) -> None:
        """Name the log, which need not exist.

        Args:
            path: As the attribute.
        """
        self.path, self._earlier = path, path.with_stem(f"{path.stem}-earlier")

    def trim(self) -> None:
        """Empty the log if it is past the cap, and keep what it ended with beside it."""
        with suppress(OSError):
            status = self.path.stat()
            # A writer that does not append goes on at its old place, after a hole that is free.
            on_disk = status.st_blocks * _BLOCK_BYTES if os.name == "posix" else status.st_size
            if min(status.st_size, on_disk) > MAX_BYTES:
                end = _read_end(self.path, MAX_BYTES)
                os.truncate(self.path, 0)
                self._earlier.write_bytes(end)

    def put_aside(self) -> None:
        """Make way for a new process's log. The last becomes `-prev-1`, and the older move up."""
        lives = [self.path.with_stem(f"{self.path.stem}-prev-{n + 1}") for n in range(KEPT_LIVES)]
        with suppress(OSError):
            if content := self._end(MAX_BYTES):
                for newer, older in reversed(list(pairwise(lives))):
                    if newer.exists():
                        newer.replace(older)
                lives[0].write_bytes(content)
            self._earlier.unlink(missing_ok=True)
            self.path.unlink(missing_ok=True)

    def quote(self) -> str:
        """Give the last lines, starting on a new line, or nothing if there are none."""
        lines = self._end(_QUOTED_BYTES).decode(errors="replace").strip().splitlines()
        text = textwrap.indent("\n".join(lines[-_QUOTED_LINES:]), "    ")
        return f"\nThe end of {self.path}:\n{text}" if lines else ""

    def _end(self, size: int) -> bytes:
        return (_read_end(self._earlier, size) + _read_end(self.path, size))[-size:]


def _read_end(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            return file.read(size).lstrip(b"\0")
    except OSError:
        return b""
