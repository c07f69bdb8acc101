"""Finding the checkpoint and the lessons that `initialize_from` or `init_path` names.

A result that is a path is one of ML-Agents' `.pt` files.
"""

import logging
from collections.abc import Iterator
from pathlib import Path, PurePath

from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.runs import mlagents
from trainer_service.runs.checkpoint import Checkpoint, read_checkpoint
from trainer_service.runs.metadata import CurriculumState, read_metadata
from trainer_service.runs.stored_run import StoredRun

log = logging.getLogger(__name__)


def find_initial_checkpoint(name: str, run: RunSettings) -> Checkpoint | Path | None:
    """Follow a behaviour's `init_path`, or else `initialize_from`.

    A file is for the behaviour that it was saved for, or for a configuration's only one. Other
    behaviours start from the run that the file lies in.

    Raises:
        CorralError: The setting leads to no usable checkpoint, and the behaviour is not just new.
    """
    init_path = run.for_behavior(name).init_path
    source = run.checkpoint_settings.initial_run
    if source is not None and source.is_file():
        is_only_one = list(run.behaviors) == [name]
        if init_path is None and (is_only_one or _behavior_of(source) == name):
            return _read(source)
        source = source.absolute().parent.parent
    if init_path is None:
        return source and _find_in_run(name, StoredRun(source), run.checkpoint_settings.resume)
    if source is not None and init_path.parent == Path():
        init_path = StoredRun(source).model_path(name).with_suffix("") / init_path
    if init_path.is_file():
        return _read(init_path)
    if stored := StoredRun.containing(init_path):
        if checkpoint := _newest(stored, stored.behavior_of_folder(init_path)):
            return checkpoint
    elif (init_path / mlagents.CHECKPOINT).exists():
        return init_path / mlagents.CHECKPOINT
    raise CorralError(f"There is no checkpoint for {name!r} at {init_path}.")


def read_initial_lessons(source: Path) -> CurriculumState:
    """Read a checkpoint's or a run's lessons and parameters, without its progress in them."""
    if source.is_dir():
        curriculum = StoredRun(source).curriculum()
    elif source.suffix == ".pt":
        curriculum = CurriculumState(lessons=mlagents.read_lessons(source.absolute().parents[1]))
    else:
        curriculum = read_metadata(source).curriculum
    return CurriculumState(curriculum.settings, curriculum.lessons, curriculum.overrides)


def _find_in_run(name: str, source: StoredRun, is_resumed: bool) -> Checkpoint | Path | None:
    for run in (source, *_ancestors(source)):  # The behaviour may have sat one run out.
        if checkpoint := _newest(run, name):
            return checkpoint
    names = ", ".join(
        each
        for each in source.behaviors
        if source.newest_metadata(each) or source.mlagents_checkpoint(each)
    )
    if not (names or is_resumed):  # A resumed run's source may be long gone.
        raise CorralError(f"There is no checkpoint for {name!r} at {source.path / name}.")
    why = f"has checkpoints only for {names}" if names else "has no checkpoints now"
    log.warning("%s starts untrained, since %s %s.", name, source.path, why)
    return None


def _newest(run: StoredRun, behavior: str) -> Checkpoint | Path | None:
    return run.newest_checkpoint(behavior) or run.mlagents_checkpoint(behavior)


def _ancestors(run: StoredRun) -> Iterator[StoredRun]:
    """Yield the run beside this one that it was initialised from, then that one's, and so on."""
    seen = {run.name}
    while (source := run.initialized_from()) and PurePath(source).name not in seen:
        run = StoredRun(run.path.parent / PurePath(source).name)
        seen.add(PurePath(source).name)
        yield run


def _read(file: Path) -> Checkpoint | Path:
    return file if file.suffix == ".pt" else read_checkpoint(file)


def _behavior_of(file: Path) -> str:
    return file.absolute().parent.name if file.suffix == ".pt" else read_metadata(file).spec.name
