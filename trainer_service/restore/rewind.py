"""`--resume-from`: taking a run back to an earlier checkpoint, and setting the later ones aside."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from trainer_service.core.errors import CorralError
from trainer_service.runs.checkpoint import (
    Checkpoint,
    read_checkpoint,
    read_newest,
    write_checkpoint,
)
from trainer_service.runs.file_names import REPLAY_BUFFER
from trainer_service.runs.metadata import SUFFIX, find_checkpoints, read_metadata, step_of
from trainer_service.runs.replacement import set_aside
from trainer_service.runs.run_folder import RunFolder

log = logging.getLogger(__name__)

_OVERSHOOT = 1.02  # A checkpoint comes a little after the round step at which it was due.


def rewind(folder: RunFolder, target: int | Literal["best"]) -> None:
    """Make each behaviour's best checkpoint, or the last one up to a step, its newest.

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
    steps = {path: step_of(path) for path in find_checkpoints(directory)}
    best_path = folder.best_checkpoint(name)
    if best_path.exists():
        steps = {best_path: read_metadata(best_path).step} | steps
    elif target == "best":
        raise CorralError(f"{name} has no best checkpoint. corral keeps one after 100 episodes.")
    if target != "best":
        earlier = [path for path, step in steps.items() if step <= target * _OVERSHOOT]
        if not earlier:
            listed = ", ".join(map(str, sorted(set(steps.values()))))
            raise CorralError(f"{name} has no checkpoint up to step {target}. It has {listed}.")
        if (path := max(reversed(earlier), key=steps.__getitem__)) != best_path:
            return read_checkpoint(path)
    best, newest = read_checkpoint(best_path), read_newest(directory)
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
    if step_of(find_checkpoints(directory)[-1]) > step:
        yield from directory.glob(REPLAY_BUFFER)
    with suppress(CorralError):
        if read_metadata(best).step > step:
            yield from find_checkpoints(directory, by_skill=True)
            yield from filter(Path.exists, (best, folder.model(name, best=True)))
