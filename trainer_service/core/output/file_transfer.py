"""Chunked transfer of a run's files to another machine.

This module runs on cluster nodes before anything is installed there, so it must need only the
standard library.
"""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple

from trainer_service.core.errors import CorralError
from trainer_service.core.output.files import FileInUseError, move

_CHUNK_BYTES = 1 << 20
_LIVE_RUN_FILES = ("run_logs/lock", "run_logs/owner", "run_logs/address", ".*.partial")


class FileChunk(NamedTuple):
    """Part of a file. The path is relative and has forward slashes."""

    path: str
    data: bytes


def chunk_file(path: str, file: BinaryIO) -> Iterator[FileChunk]:
    """Yield the file's content under the name `path`. An empty file gives one empty chunk."""
    yield FileChunk(path, file.read(_CHUNK_BYTES))
    while data := file.read(_CHUNK_BYTES):
        yield FileChunk(path, data)


def chunk_folder(folder: Path, pattern: str = "**/*") -> Iterator[FileChunk]:
    """Yield the files of a run folder that match a glob. Symlinks could escape, and are skipped."""
    folder = folder.resolve()
    for path in sorted(folder.glob(pattern)):
        is_linked = path.resolve() != path
        if not path.is_file() or is_linked or any(map(path.match, _LIVE_RUN_FILES)):
            continue
        # A live run may delete an old checkpoint at any moment.
        with suppress(FileNotFoundError), path.open("rb") as file:
            yield from chunk_file(path.relative_to(folder).as_posix(), file)


def write_chunks(chunks: Iterable[FileChunk], folder: Path, *, models_only: bool) -> list[Path]:
    """Write received files. No file appears in the folder until all have arrived.

    Args:
        chunks: The files' parts, from a sender that is not trusted.
        folder: Created if missing. Files of the same names are replaced.
        models_only: Accept only ONNX files, and no subfolders.

    Raises:
        CorralError: A path is unsafe or not allowed, or the folder cannot be written.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".corral-", dir=folder) as staging:
            paths = {}
            for chunk in chunks:
                staged = Path(staging, _safe_path(chunk.path, models_only))
                paths[chunk.path] = staged
                staged.parent.mkdir(parents=True, exist_ok=True)
                with staged.open("ab") as file:
                    file.write(chunk.data)
            for path, staged in paths.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                move(staged, folder / path)
    except FileInUseError as error:
        raise CorralError(f"{error}. Close the file in that program, and pull again.") from None
    except OSError as error:
        raise CorralError(f"Cannot write to {folder}: {error.strerror}.") from None
    return [folder / path for path in paths]


def _safe_path(text: str, models_only: bool) -> PurePosixPath:
    """Parse a received file's name, or raise `CorralError` if it may not be written."""
    path = PurePosixPath(text)
    local = Path(text)  # Windows also reads backslashes and drives.
    is_inside = bool(local.parts) and not local.anchor and ".." not in local.parts
    is_model = len(local.parts) == 1 and path.suffix == ".onnx"
    if not text.isprintable() or not is_inside or (models_only and not is_model):
        raise CorralError(f"The run sent a file named {text!r}, which was refused.")
    return path
