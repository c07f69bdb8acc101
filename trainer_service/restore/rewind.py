"""Taking a run back to an earlier checkpoint, and setting the later ones aside."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from trainer_service.core.errors import CorralError
from trainer_service.runs.checkpoint import Checkpoint, write_checkpoint
from trainer_service.runs.file_names import REPLAY_BUFFER
from trainer_service.runs.metadata import SUFFIX, find_checkpoints, read_metadata, step_of
from trainer_service.runs.replacement import set_aside
from trainer_service.runs.run_folder import RunFolder
from trainer_service.runs.stored_run import StoredRun

log = logging.getLogger(__name__)


def rewind(folder: RunFolder, target: int | Literal["best"]) -> None:
    """Take each behaviour back to its best checkpoint, or to the checkpoint due at a step.

    Args:
        folder: The run's folder, which the caller has claimed.

    Raises:
        CorralError: There is no such checkpoint, or a file cannot be moved. Nothing is lost.
    """
    stored = StoredRun(folder.path)
    names = [name for name in stored.behaviors if stored.newest_metadata(name)]
    if not names:
        raise CorralError(f"{folder.path} has no checkpoints of corral to go back to.")
    chosen = {name: _choose(stored, folder, name, target) for name in names}
    later = [
        path
        for name, checkpoint in chosen.items()
        for path in _files_after(checkpoint.metadata.step, folder, name)
    ]
    try:
        for name, checkpoint in chosen.items():
            log.info("%s goes back to step %d.", name, checkpoint.metadata.step)
            if not checkpoint.path.exists():
                write_checkpoint(checkpoint)
        _set_aside_with_statistics(later, folder)
    except OSError as error:
        raise CorralError(f"Cannot take {folder.path} back to an earlier step: {error}.") from None


def set_superseded_aside(folder: RunFolder, name: str) -> None:
    """Set aside what corral saved of a behaviour before ML-Agents trained it again.

    Raises:
        CorralError: A file cannot be moved.
    """
    files = list(_files_after(-1, folder, name))  # Every file is from after step -1.
    try:
        _set_aside_with_statistics(files, folder)
    except OSError as error:
        raise CorralError(f"Cannot move the earlier files of {name!r}: {error}.") from None


def _set_aside_with_statistics(files: list[Path], folder: RunFolder) -> None:
    if files:
        destination = set_aside(files, folder.path)
        for file in filter(Path.exists, (folder.stats_csv, folder.result)):
            shutil.copy2(file, destination)
        log.info("The later checkpoints and statistics are kept in %s.", destination)


def _choose(
    stored: StoredRun, folder: RunFolder, name: str, target: int | Literal["best"]
) -> Checkpoint:
    if target == "best":
        chosen: Checkpoint | None = stored.best_checkpoint(name)
    else:
        chosen = stored.checkpoint_at(name, target)
    if chosen is None:
        raise CorralError(f"{name} has no best checkpoint, since it has not had a score.")
    if chosen.metadata.rank is None:  # A regular checkpoint has all that a resume needs.
        return chosen
    newest = stored.newest_checkpoint(name)
    assert newest is not None
    file_name = f"{folder.checkpoint_prefix(name)}-{chosen.metadata.step}{SUFFIX}"
    return _made_resumable(chosen, newest, folder.behavior(name) / file_name)


def _made_resumable(ranked: Checkpoint, newest: Checkpoint, path: Path) -> Checkpoint:
    """Complete a checkpoint that was kept for its score with parts of the newest checkpoint.

    Such a checkpoint has neither summaries nor opponents. If an earlier rewind made it the best,
    it has no critic either.
    """
    step = ranked.metadata.step
    ratings = ranked.metadata.self_play.ratings if ranked.metadata.self_play else {}
    has_critic = any(not name.startswith("policy.") for name in ranked.tensors)
    changes = {"rank": None, "mlagents_fingerprint": newest.metadata.mlagents_fingerprint}
    return Checkpoint(
        path,
        ranked.metadata.model_copy(update=changes),
        ranked.tensors if has_critic else {**newest.tensors, **ranked.tensors},
        [summary for summary in newest.history if summary.step <= step],
        {number: weights for number, weights in newest.opponents.items() if number in ratings},
    )


def _files_after(step: int, folder: RunFolder, name: str) -> Iterator[Path]:
    """Yield the behaviour's checkpoints, models and replay buffer that were saved after a step."""
    directory = folder.behavior(name)
    later = [path for path in find_checkpoints(directory) if step_of(path) > step]
    for path in later:
        yield from filter(Path.exists, (path, path.with_suffix(".onnx")))
    if later:
        yield from directory.glob(REPLAY_BUFFER)
    yield from (path for path in find_checkpoints(directory, by_skill=True) if step_of(path) > step)
    best = folder.best_checkpoint(name)
    with suppress(CorralError):  # The behaviour may have no best checkpoint.
        if read_metadata(best).step > step:
            yield from filter(Path.exists, (best, folder.model(name, best=True)))
