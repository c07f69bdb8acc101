"""`--resume-from`: taking a run back to an earlier checkpoint, and setting the later ones aside."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from trainer_service.core.errors import CorralError
from trainer_service.storage.checkpoint import (
    Checkpoint,
    read_checkpoint,
    read_newest,
    write_checkpoint,
)
from trainer_service.storage.metadata import SUFFIX, find_checkpoints, read_metadata, step_of
from trainer_service.storage.replacement import set_aside
from trainer_service.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def rewind(folder: RunFolder, target: int | Literal["best"]) -> None:
    """Make each behaviour's best checkpoint, or the one nearest to a step, its newest.

    Args:
        folder: Already claimed.

    Raises:
        CorralError: There is no such checkpoint, or a file cannot be moved. Nothing is lost.
    """
    names = [name for name in folder.stems if find_checkpoints(folder.behavior(name))]
    if not names:
        raise CorralError(f"{folder.path} has no checkpoints of corral to go back to.")
    chosen = {name: _choose(folder, name, target) for name in names}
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
        if later:
            destination = set_aside(later, folder.path)
            for file in filter(Path.exists, (folder.stats_csv, folder.result)):
                shutil.copy2(file, destination)
            log.info("The later checkpoints and statistics are kept in %s.", destination)
    except OSError as error:
        raise CorralError(f"Cannot take {folder.path} back: {error}.") from None


def _choose(folder: RunFolder, name: str, target: int | Literal["best"]) -> Checkpoint:
    directory = folder.behavior(name)
    if target != "best":
        paths = find_checkpoints(directory)
        return read_checkpoint(min(paths, key=lambda path: abs(step_of(path) - target)))
    if not folder.best_checkpoint(name).exists():
        raise CorralError(f"{name} has no best checkpoint. corral keeps one after 100 episodes.")
    best, newest = read_checkpoint(folder.best_checkpoint(name)), read_newest(directory)
    assert newest is not None
    step = best.metadata.step
    # The best checkpoint has neither summaries nor opponents. Those that had been made by then do.
    ratings = best.metadata.self_play.ratings if best.metadata.self_play else {}
    return Checkpoint(
        directory / f"{folder.checkpoint_prefix(name)}-{step}{SUFFIX}",
        best.metadata.model_copy(update={"merit": None}),
        best.tensors,
        [summary for summary in newest.history if summary.step <= step],
        {number: weights for number, weights in newest.opponents.items() if number in ratings},
    )


def _files_after(step: int, folder: RunFolder, name: str) -> Iterator[Path]:
    directory, best = folder.behavior(name), folder.best_checkpoint(name)
    for path in find_checkpoints(directory):
        if step_of(path) > step:
            yield from filter(Path.exists, (path, path.with_suffix(".onnx")))
    with suppress(CorralError):
        if read_metadata(best).step > step:
            yield from find_checkpoints(directory, by_skill=True)
            yield from filter(Path.exists, (best, folder.model(name, best=True)))
