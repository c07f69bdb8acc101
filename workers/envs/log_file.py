"""A log file that another process writes: capping, rotating and quoting it."""

import os
import textwrap
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from trainer_service.core.output.files import write_atomically

MAX_BYTES = 10 << 20
BACKUPS = 3
_QUOTED_LINES = 12
_QUOTED_BYTES = 4096
_PROBE_BYTES = 64
_READ_BYTES = 12 << 10
_CRASH_BYTES = 32 << 10  # the ends of both logs, and the reason


class LogFile:
    """A log that need not exist. No method raises, since a log problem must not end a run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._earlier = path.with_stem(f"{path.stem}-earlier")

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
            if content := self.tail(MAX_BYTES):
                for newer, older in reversed(list(pairwise(backups))):
                    if newer.exists():
                        newer.replace(older)
                backups[0].write_bytes(content)
            self._earlier.unlink(missing_ok=True)
            self.path.unlink(missing_ok=True)

    def quote(self) -> str:
        """Return the log's last lines for an error message, after a newline, or an empty string."""
        lines = self.tail(_QUOTED_BYTES).decode(errors="replace").strip().splitlines()
        if not lines:
            return ""
        text = textwrap.indent("\n".join(lines[-_QUOTED_LINES:]), "    ")
        return f"\nThe end of {self.path}:\n{text}"

    def tail(self, size: int) -> bytes:
        """Return the last `size` bytes, including those that `trim` has moved away."""
        content = _read_tail(self._earlier, size) + _read_tail(self.path, size)
        return content[-size:]

    def _exceeds_limit(self) -> bool:
        """After a truncation, a writer that does not append leaves zeros, which do not count."""
        with self.path.open("rb") as file:
            excess = file.seek(0, os.SEEK_END) - MAX_BYTES
            if excess <= 0:
                return False
            probe_size = min(excess, _PROBE_BYTES)
            file.seek(excess - probe_size)
            return any(file.read(probe_size))


def player_logs(folder: Path, number: int) -> list[LogFile]:
    """Return a player's Unity log, and the log of what it printed."""
    return [LogFile(folder / f"Player-{number}{suffix}.log") for suffix in ("", "-console")]


def crash_log(folder: Path, number: int) -> LogFile:
    """Return the record of a player's last crash, which its restarts leave alone."""
    return LogFile(folder / f"Player-{number}-crash.log")


def record_crash(folder: Path, number: int, reason: str) -> None:
    heading = f"The last crash, at {time.strftime('%Y-%m-%d %H:%M:%S')}: {reason}"
    text = f"{heading}\n\n{_read_ends(player_logs(folder, number))}\n"
    with suppress(OSError):
        write_atomically(crash_log(folder, number).path, text.encode(errors="replace"))


def read_player_logs(folder: Path, number: int) -> str:
    """Return the end of a player's logs under their names, or nothing if they are empty.

    The player's last crash comes at the end, since a terminal and the page show the end first.
    """
    crash = crash_log(folder, number).tail(_CRASH_BYTES).decode(errors="replace").strip()
    present = _read_ends(player_logs(folder, number))
    if crash.endswith(present):  # The player has not been started again.
        return crash
    return "\n\n".join(filter(None, (present, crash)))


def _read_ends(logs: Sequence[LogFile]) -> str:
    sections = []
    for log in logs:
        text = log.tail(_READ_BYTES).decode(errors="replace").strip()
        if text:
            sections.append(f"{log.path.name}:\n{text}")
    return "\n\n".join(sections)


def _read_tail(path: Path, size: int) -> bytes:
    if path.is_symlink():  # In someone else's run, a link could lead to a private file.
        return b""
    try:
        with path.open("rb") as file:
            end = file.seek(0, os.SEEK_END)
            file.seek(max(0, end - size))
            return file.read(size).lstrip(b"\0")
    except OSError:
        return b""
