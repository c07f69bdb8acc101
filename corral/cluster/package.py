"""The zip file that becomes a job's working folder on every node, and its manifest."""

import os
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from itertools import filterfalse
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from trainer_service.core.errors import CorralError
from trainer_service.transport.tls import TlsIdentity
from trainer_service.transport.tokens import TokenVerifier

MAX_BYTES = 100 * 2**20
"""The upload limit of Ray's Jobs API."""

_CORRAL_PACKAGES = ("corral", "trainer_service", "workers")
_CHUNK_BYTES = 1 << 20
_RESERVE_BYTES = 2 << 20  # for the zip index, and the small files that are added last


class PackageTooLargeError(CorralError):
    """The package exceeds `MAX_BYTES`."""


class Package:
    """A job's zip file. corral builds it, since Ray would not compress and would obey `.gitignore`.

    Attributes:
        executables: The packaged files that are executable. Ray loses their mode on unpacking.
    """

    def __init__(self, path: Path) -> None:
        """Create the zip with corral's source, so that the job runs the submitter's version."""
        self._path = path
        self.executables: list[str] = []
        self._zip = zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED)
        root = Path(__file__).parents[2]
        for name in _CORRAL_PACKAGES:
            self.add_files(root, walk_files(root / name, is_cache_or_hidden), under=".")
        release = version("corral")
        metadata = f"Metadata-Version: 2.1\nName: corral\nVersion: {release}\n"
        self.add_text(f"corral-{release}.dist-info/METADATA", metadata)
        self.executables.clear()  # Python imports these files, so their mode does not matter.

    @property
    def nbytes(self) -> int:
        """The compressed size so far."""
        return self._path.stat().st_size

    def add_text(self, name: str, text: str) -> None:
        """Add a small file, without checking the size limit."""
        self._zip.writestr(name, text)

    def add_files(self, root: Path, files: Iterable[Path], *, under: str) -> None:
        """Add files from inside `root`, keeping their layout, to the package's folder `under`.

        Raises:
            PackageTooLargeError: Raised as soon as the limit is passed.
            CorralError: A file cannot be read.
        """
        for file in files:
            name = (Path(under) / file.relative_to(root)).as_posix()
            try:
                self._compress(file, name)
            except (OSError, UnicodeError) as error:
                raise CorralError(f"Cannot ship {file}: {error}") from None
            if os.access(file, os.X_OK):
                self.executables.append(name)

    def finish(self) -> Path:
        """Close the zip file, and return its path."""
        self._zip.close()
        return self._path

    def _compress(self, file: Path, name: str) -> None:
        with file.open("rb") as source, self._zip.open(name, "w") as entry:
            while data := source.read(_CHUNK_BYTES):
                entry.write(data)
                if self.nbytes > MAX_BYTES - _RESERVE_BYTES:
                    raise PackageTooLargeError(
                        f"With {file}, the job is over Ray's limit of {MAX_BYTES >> 20} MiB, "
                        "even compressed."
                    )


@contextmanager
def temporary_package() -> Iterator[Package]:
    with tempfile.TemporaryDirectory(prefix="corral-") as folder:
        package = Package(Path(folder, "job.zip"))
        try:
            yield package
        finally:
            package.finish()


def walk_files(folder: Path, is_excluded: Callable[[Path], bool]) -> Iterator[Path]:
    """Yield the files below a folder, following links. `is_excluded` also prunes folders."""
    for entry in filterfalse(is_excluded, sorted(folder.iterdir())):
        if entry.is_file():
            yield entry
        elif entry.is_dir():
            links_to_ancestor = folder.resolve().is_relative_to(entry.resolve())
            if not links_to_ancestor:
                yield from walk_files(entry, is_excluded)


def is_cache_or_hidden(path: Path) -> bool:
    return path.name == "__pycache__" or path.name.startswith(".")


class Certificate(BaseModel, frozen=True):
    """A certificate from the token's authority, for a key that was made on the learner's node."""

    chain: str
    authority: str
    key_file: str

    def take_identity(self) -> TlsIdentity:
        """Read the key, and delete its file."""
        try:
            key = Path(self.key_file).read_text()
            Path(self.key_file).unlink()
        except OSError as error:
            raise CorralError(
                f"Cannot use the job's key, {self.key_file}: {error.strerror}. "
                "Submit the run again."
            ) from None
        return TlsIdentity(self.chain, key, self.authority)


class Manifest(BaseModel, frozen=True):
    """What a submitted job needs besides its settings and flags.

    The manifest is in the job's package, where anyone on a node can read it.

    Attributes:
        verifier: Verifies the run's token. The token itself stays on the submitting machine.
        certificate: None if the run has the user's own certificate, or no TLS.
        executables: The package's files that must be made executable again.
        has_gpu: Whether a GPU is reserved for the learner, which must then work.
    """

    verifier: TokenVerifier
    certificate: Certificate | None
    executables: tuple[str, ...]
    has_gpu: bool = False

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.model_validate_json(path.read_bytes())
