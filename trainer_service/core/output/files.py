"""Atomic file writes: a crash leaves either the old content or the new."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL_NAME = ".{}.partial"
"""The pattern of a file's temporary name while it is being written."""
_IN_USE_ERRORS = (5, 32, 33)  # Windows' access denied, sharing violation and lock violation
_RETRY_DELAYS_S = (0.01, 0.04, 0.15, 0.3, 0.5)


class FileInUseError(OSError):
    """Windows neither replaces, moves nor deletes a file that another program has open."""

    def __str__(self) -> str:
        return f"{self.filename} is {self.strerror}"


def move(source: Path, target: Path) -> Path:
    """Rename a file or folder, replacing any file at `target`, and return `target`.

    Unity and virus scanners open each new file for a moment, so this tries for about a second.

    Raises:
        FileInUseError: The source or the target stayed open in another program.
    """
    for delay_s in (0.0, *_RETRY_DELAYS_S):
        time.sleep(delay_s)
        try:
            return source.replace(target)
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _IN_USE_ERRORS:
                raise
    in_use = target if os.path.lexists(target) else source
    raise FileInUseError(errno.EBUSY, "open in another program, or read-only", str(in_use))


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file's content, creating its folder if missing."""
    with open_atomically(path) as file:
        file.write(content)


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(PARTIAL_NAME.format(path.name))
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        move(partial, path)
    finally:
        with suppress(OSError):  # The next run to claim the folder removes a leftover.
            partial.unlink()
    # Sync the folder. Otherwise a power cut could undo the rename but keep a later deletion.
    with suppress(OSError):  # Windows cannot open a folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
