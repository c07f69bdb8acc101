"""The zip file that becomes a job's working folder on every node."""

import os
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from itertools import filterfalse
from pathlib import Path

from trainer_service.core.errors import CorralError

MAX_BYTES = 100 * 2**20
"""What Ray's Jobs API takes."""

_OWN_PACKAGES = ("corral", "trainer_service", "workers")
_PIECE_BYTES = 1 << 20
_RESERVE_BYTES = 2 << 20  # for the index at the end, and the few small files that come last


class TooLargeError(CorralError):
    """The package has outgrown `MAX_BYTES`."""


class Package:
    """Is compressed here, since Ray would not compress it, and would heed `.gitignore`.

    Attributes:
        executables: The files whose mode Ray will lose.
    """

    def __init__(self, path: Path) -> None:
        """Start with corral itself, so that the job runs the version that has checked its settings.

        Args:
            path: Of the file to make.
        """
        self._path, self.executables = path, list[str]()
        self._zip = zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED)
        root = Path(__file__).parents[2]
        for name in _OWN_PACKAGES:
            self.add_files(root, files_in(root / name, is_not_source), under=".")
        release = version("corral")
        metadata = f"Metadata-Version: 2.1\nName: corral\nVersion: {release}\n"
        self.add_text(f"corral-{release}.dist-info/METADATA", metadata)
        self.executables.clear()

    @property
    def nbytes(self) -> int:
        """Its size so far."""
        return self._path.stat().st_size

    def add_text(self, name: str, text: str) -> None:
        """Add a small file.

        Args:
            name: Its path in the package.
            text: Its content.
        """
        self._zip.writestr(name, text)

    def add_files(self, root: Path, files: Iterable[Path], *, under: str) -> None:
        """Add files, giving up as soon as there is no room.

        Args:
            root: The folder whose layout they keep.
            files: Inside it.
            under: Where that folder goes in the package.

        Raises:
            TooLargeError: They do not fit.
            CorralError: One cannot be read.
        """
        for file in files:
            name = (Path(under) / file.relative_to(root)).as_posix()
            try:
                with file.open("rb") as source, self._zip.open(name, "w") as entry:
                    while data := source.read(_PIECE_BYTES):
                        entry.write(data)
                        if self.nbytes > MAX_BYTES - _RESERVE_BYTES:
                            raise TooLargeError(
                                f"With {file}, the job is over Ray's limit of "
                                f"{MAX_BYTES >> 20} MiB, even compressed."
                            )
            except (OSError, UnicodeError) as error:
                raise CorralError(f"Cannot ship {file}: {error}") from None
            if os.access(file, os.X_OK):
                self.executables.append(name)

    def finish(self) -> Path:
        """Close the file, and return it."""
        self._zip.close()
        return self._path


@contextmanager
def new_package() -> Iterator[Package]:
    """Make a package that is deleted afterwards."""
    with tempfile.TemporaryDirectory(prefix="corral-") as folder:
        package = Package(Path(folder, "job.zip"))
        try:
            yield package
        finally:
            package.finish()


def files_in(folder: Path, is_left_out: Callable[[Path], bool]) -> Iterator[Path]:
    """List the files below a folder, through links too.

    Args:
        folder: Where to start.
        is_left_out: Asked of each file and folder.
    """
    for entry in filterfalse(is_left_out, sorted(folder.iterdir())):
        if entry.is_file():
            yield entry
        elif entry.is_dir() and not folder.resolve().is_relative_to(entry.resolve()):
            yield from files_in(entry, is_left_out)


def is_not_source(path: Path) -> bool:
    """Say whether a Python package can do without a file or a folder.

    Args:
        path: Inside it.
    """
    return path.name == "__pycache__" or path.name.startswith(".")
