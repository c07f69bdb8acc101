"""Files in pieces, for moving results to another machine. This needs only Python itself."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple

from trainer_service.core.errors import CorralError

_PIECE_BYTES = 1 << 20
_ONLY_OF_A_LIVE_RUN = ("run_logs/lock", "run_logs/owner", "run_logs/address", ".*.partial")


class FileChunk(NamedTuple):
    """Part of a file, whose path is relative and has forward slashes."""

    path: str
    data: bytes


def chunk_file(path: str, file: BinaryIO) -> Iterator[FileChunk]:
    """Yield at least one piece.

    Args:
        path: What the receiver is to call the file.
        file: Open for reading.
    """
    yield FileChunk(path, file.read(_PIECE_BYTES))
    while data := file.read(_PIECE_BYTES):
        yield FileChunk(path, data)


def chunk_folder(folder: Path, pattern: str = "**/*") -> Iterator[FileChunk]:
    """Yield a run's files. Links are left out, since they could lead anywhere.

    Args:
        folder: The run's.
        pattern: Which of them.
    """
    folder = folder.resolve()
    for path in sorted(folder.glob(pattern)):
        if (
            path.is_file()
            and path.resolve() == path
            and not any(map(path.match, _ONLY_OF_A_LIVE_RUN))
        ):
            # A live run deletes its old checkpoints.
            with suppress(FileNotFoundError), path.open("rb") as file:
                yield from chunk_file(path.relative_to(folder).as_posix(), file)


def write_chunks(pieces: Iterable[FileChunk], folder: Path, *, models_only: bool) -> list[Path]:
    """Write files, none of which appears before all are whole.

    Args:
        pieces: From a sender that is not trusted.
        folder: Made if need be. Files of the same names are replaced.
        models_only: Take nothing but ONNX files, and no folders.

    Raises:
        CorralError: A path is not one that was asked for, or the folder cannot be written.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".corral-", dir=folder) as staging:
            paths = {}
            for piece in pieces:
                paths[piece.path] = staged = Path(staging, _checked(piece.path, models_only))
                staged.parent.mkdir(parents=True, exist_ok=True)
                with staged.open("ab") as file:
                    file.write(piece.data)
            for path, staged in paths.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                staged.replace(folder / path)
    except OSError as error:
        raise CorralError(f"Cannot write to {folder}: {error.strerror}.") from None
    return [folder / path for path in paths]


def _checked(text: str, models_only: bool) -> PurePosixPath:
    path, here = PurePosixPath(text), Path(text)  # Windows also reads backslashes and drives.
    stays_inside = text.isprintable() and here.parts and not here.anchor and ".." not in here.parts
    if not stays_inside or (models_only and (len(here.parts) > 1 or path.suffix != ".onnx")):
        raise CorralError(f"The run sent a file named {text!r}, which was refused.")
    return path
