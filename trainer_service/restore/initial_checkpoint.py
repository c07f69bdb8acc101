"""Finding the checkpoint and the lessons that `initialize_from` or `init_path` names.

corral's checkpoints are returned as a `Checkpoint`, and ML-Agents' `.pt` files as a path.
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

    If `initialize_from` names a file, the file applies to the behaviour that it was saved for, or
    to the configuration's only behaviour. Other behaviours start from the run that holds the file.

    Raises:
        CorralError: The setting leads to no usable checkpoint, and the behaviour is not just new.
    """
    init_path = run.for_behavior(name).init_path
    source = run.checkpoint_settings.initial_run
    if source is not None and source.is_file():
        is_only_behavior = list(run.behaviors) == [name]
        if init_path is None and (is_only_behavior or _behavior_of(source) == name):
            return _read(source)
        source = source.absolute().parent.parent
    if init_path is None:
        if source is None:
            return None
        return _find_in_run(name, StoredRun(source), run.checkpoint_settings.resume)
    is_bare_name = init_path.parent == Path()
    if source is not None and is_bare_name:
        behavior_folder = StoredRun(source).model_path(name).with_suffix("")
        init_path = behavior_folder / init_path
    return _find_at_path(name, init_path)


def _find_at_path(name: str, init_path: Path) -> Checkpoint | Path:
    """Read the checkpoint at a path, or the newest one in a behaviour's folder."""
    if init_path.is_file():
        return _read(init_path)
    if stored := StoredRun.containing(init_path):
        if checkpoint := _newest(stored, stored.behavior_of_folder(init_path)):
            return checkpoint
    elif (init_path / mlagents.CHECKPOINT).exists():
        return init_path / mlagents.CHECKPOINT
    raise CorralError(f"There is no checkpoint for {name!r} at {init_path}.")


def read_initial_lessons(source: Path) -> CurriculumState:
    """Read a checkpoint's or a run's lessons and parameters, without any lesson's progress."""
    if source.is_dir():
        curriculum = StoredRun(source).curriculum()
    elif source.suffix == ".pt":
        curriculum = CurriculumState(lessons=mlagents.read_lessons(source.absolute().parents[1]))
    else:
        curriculum = read_metadata(source).curriculum
    return CurriculumState(curriculum.settings, curriculum.lessons, curriculum.overrides)


def _find_in_run(name: str, source: StoredRun, is_resumed: bool) -> Checkpoint | Path | None:
    for run in (source, *_ancestors(source)):  # A run's scene may have lacked the behaviour.
        if checkpoint := _newest(run, name):
            return checkpoint
    names = ", ".join(
        each
        for each in source.behaviors
        if source.newest_metadata(each) or source.mlagents_checkpoint(each)
    )
    if not names and not is_resumed:  # A resumed run's source may have been deleted since.
        raise CorralError(f"There is no checkpoint for {name!r} at {source.path / name}.")
    why = f"has checkpoints only for {names}" if names else "has no checkpoints now"
    log.warning("%s starts untrained, since %s %s.", name, source.path, why)
    return None


def _newest(run: StoredRun, behavior: str) -> Checkpoint | Path | None:
    return run.newest_checkpoint(behavior) or run.mlagents_checkpoint(behavior)


def _ancestors(run: StoredRun) -> Iterator[StoredRun]:
    """Yield the chain of runs, in the same results folder, that a run was initialised from."""
    seen = {run.name}
    while source := run.initialized_from():
        name = PurePath(source).name
        if name in seen:
            return
        seen.add(name)
        run = StoredRun(run.path.parent / name)
        yield run


def _read(file: Path) -> Checkpoint | Path:
    return file if file.suffix == ".pt" else read_checkpoint(file)


def _behavior_of(file: Path) -> str:
    return file.absolute().parent.name if file.suffix == ".pt" else read_metadata(file).spec.name
