"""Finding the checkpoint and the lessons that `initialize_from` or `init_path` names.

A result that is a path is one of ML-Agents' `.pt` files.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath

from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.runs import mlagents
from trainer_service.runs.checkpoint import Checkpoint, read_checkpoint, read_newest
from trainer_service.runs.file_names import read_stems
from trainer_service.runs.metadata import CurriculumState, find_checkpoints, read_metadata
from trainer_service.runs.run_folder import RunFolder

log = logging.getLogger(__name__)


def find_initial_checkpoint(name: str, run: RunSettings) -> Checkpoint | Path | None:
    """Follow a behaviour's `init_path`, or else `initialize_from`.

    A file is for the behaviour that it was saved for, or for a configuration's only one. Other
    behaviours start from the run that the file lies in.

    Raises:
        CorralError: The setting leads to no usable checkpoint, and the behaviour is not just new.
    """
    path = init_path = run.for_behavior(name).init_path
    source = run.checkpoint_settings.initial_run
    if source is not None and source.is_file():
        is_only_one = list(run.behaviors) == [name]
        if init_path is None and (is_only_one or _behavior_of(source) == name):
            return _read(source)
        source = source.absolute().parent.parent
    if source is not None and (path is None or path.parent == Path()):
        path = source / read_stems(source).get(name, name) / (path or "")
    elif path is None:
        return None
    if path.is_file():
        return _read(path)
    if checkpoint := read_newest(path) or next(path.glob(mlagents.CHECKPOINT), None):
        return checkpoint
    if source and init_path is None:
        for earlier in _ancestors(source):  # The behaviour may have sat one run out.
            if checkpoint := read_newest(earlier / read_stems(earlier).get(name, name)):
                return checkpoint
        names = ", ".join(
            folder.name
            for folder in sorted(source.glob("*/"))
            if find_checkpoints(folder) or (folder / mlagents.CHECKPOINT).exists()
        )
        if names or run.checkpoint_settings.resume:  # A resumed run's source may be long gone.
            why = f"has checkpoints only for {names}" if names else "has no checkpoints now"
            log.warning("%s starts untrained, since %s %s.", name, source, why)
            return None
    raise CorralError(f"There is no checkpoint for {name!r} at {path}.")


def read_initial_lessons(source: Path) -> CurriculumState:
    """Read the lessons that a checkpoint or a run had reached, without its progress in them."""
    run, paths = source.absolute().parent.parent, [source]
    if source.is_dir():
        run, paths = source, [p for each in source.glob("*/") for p in find_checkpoints(each)[-2:]]
    stored = []
    for path in paths:
        with suppress(CorralError):
            stored.append(read_metadata(path))
    if not stored:
        return CurriculumState(lessons=mlagents.read_lessons(run))
    curriculum = max(stored, key=lambda each: each.elapsed_s).curriculum
    return CurriculumState(curriculum.settings, curriculum.lessons)


def _ancestors(run: Path) -> Iterator[Path]:
    """Yield the run beside this one that it was initialised from, then that one's, and so on."""
    seen = {run.name}
    while source := RunFolder.at(run).stored_initialize_from():
        if (run := run.parent / PurePath(source).name).name in seen:
            return
        seen.add(run.name)
        yield run


def _read(file: Path) -> Checkpoint | Path:
    return file if file.suffix == ".pt" else read_checkpoint(file)


def _behavior_of(file: Path) -> str:
    return file.absolute().parent.name if file.suffix == ".pt" else read_metadata(file).spec.name
