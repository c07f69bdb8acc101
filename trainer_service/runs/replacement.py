"""`--force`: removing all of an earlier run's results or none, and nothing else."""

import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from trainer_service.core.errors import CorralError
from trainer_service.core.output.files import move
from trainer_service.runs import file_names
from trainer_service.runs.metadata import find_checkpoints, read_metadata

EARLIER = "earlier-results"
"""The subfolder for files that a run would otherwise overwrite."""

PENDING = ".replacing"
"""The subfolder that holds a run's results while it is being replaced."""

_COMMITTED = ".replaced"


@contextmanager
def replacing_results(run: Path, behaviors: Collection[str]) -> Iterator[None]:
    """Move the results aside, and delete them only if the body succeeds.

    After a crash within the body, `recover` puts the results back.

    Args:
        behaviors: The names that the new run lists, whose old files it would take for its own.

    Raises:
        OSError: A file could not be moved. All files are back in their places.
    """
    results = _find_results(run, behaviors)
    try:
        move_files(results, run, run / PENDING)
        yield
        move(run / PENDING, run / _COMMITTED)
    finally:
        recover(run)
    for folder in {result.parent for result in results} - {run}:
        with suppress(OSError):  # The user has files of their own in the folder.
            folder.rmdir()


def recover(run: Path) -> None:
    """Undo an interrupted replacement, or finish it if only the deletion is left."""
    pending = run / PENDING
    if pending.exists():
        files = [p for p in pending.rglob("*") if p.is_symlink() or not p.is_dir()]
        move_files(files, pending, run)
        shutil.rmtree(pending)
    shutil.rmtree(run / _COMMITTED, ignore_errors=True)


def set_aside(files: Iterable[Path], run: Path) -> Path:
    """Move files that would be overwritten into a new subfolder of the run, and return it."""
    folders = (run / EARLIER / str(number) for number in count(1))
    destination = next(folder for folder in folders if not folder.exists())
    move_files(files, run, destination)
    return destination


def move_files(files: Iterable[Path], source: Path, target: Path) -> None:
    """Move files to the same relative paths within the target folder."""
    target.mkdir(parents=True, exist_ok=True)
    for file in files:
        moved = target / file.relative_to(source)
        moved.parent.mkdir(exist_ok=True)
        move(file, moved)


def _find_results(run: Path, behaviors: Collection[str]) -> list[Path]:
    listed = file_names.list_files(run)
    known = {file.parts[0] for file in listed if len(file.parts) == 2}.intersection(behaviors)
    results = {run / file for file in file_names.written_by_trainer(listed, known)}
    for stem in file_names.behavior_folders(listed) | known:
        # The checkpoints of a renamed behaviour still have its old name.
        for path in find_checkpoints(run / stem):
            with suppress(CorralError):
                read_metadata(path)
                results |= {path, path.with_suffix(".onnx")}
    # A symlinked folder's files are outside the run, so only the link counts as a result.
    outermost = {p.parent if p.parent != run and p.parent.is_symlink() else p for p in results}
    return sorted(p for p in outermost if p.is_symlink() or p.is_file())
