"""Finding the checkpoints that `corral export` was given, and writing their ONNX models."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainer_service.core.errors import CorralError
from trainer_service.core.output.files import write_atomically
from trainer_service.core.unity_package import ENGINE_NAMES, InferenceEngine
from trainer_service.runs.stored_run import Checkpoint, StoredRun, newer_model, read_checkpoint

log = logging.getLogger(__name__)


def read_checkpoints(source: Path) -> dict[Path, Checkpoint]:
    """Read a checkpoint file, or each behaviour's newest in a folder. Keys are the ONNX paths."""
    if source.is_file():
        return {source.with_suffix(".onnx"): read_checkpoint(source)}
    run, behaviors = _find_behaviors(source)
    checkpoints = {}
    for behavior in behaviors:
        if newest := run.newest_checkpoint(behavior):
            checkpoints[run.model_path(behavior)] = newest
    if checkpoints:
        return checkpoints
    for behavior in behaviors:
        if mlagents_checkpoint := run.mlagents_checkpoint(behavior):
            read_checkpoint(mlagents_checkpoint)  # Raises an error that names the kind of file.
    raise CorralError(f"{source} has no checkpoints. Name one run's folder, such as results/ppo.")


def _find_behaviors(folder: Path) -> tuple[StoredRun, Sequence[str]]:
    """Return the run and the behaviours that a run's folder, or a behaviour's folder, holds."""
    run = StoredRun(folder)
    if behaviors := run.behaviors:
        return run, behaviors
    if outer_run := StoredRun.containing(folder):
        return outer_run, [outer_run.behavior_of_folder(folder.absolute())]
    return run, []


def write_models(
    checkpoints: Mapping[Path, Checkpoint],
    folder: Path | None,
    engine: InferenceEngine | None,
    *,
    mean_actions: bool | None = None,
) -> None:
    """Export each checkpoint to the path that is its key, or under that name in `folder`.

    Args:
        mean_actions: Overrides the setting of that name, with which the checkpoints were saved.
    """
    # Import torch late, so that a mistake in the arguments is reported quickly.
    from trainer_service.saving.export import export_checkpoint

    for model_path, checkpoint in checkpoints.items():
        metadata = checkpoint.metadata
        path = folder / model_path.name if folder else model_path
        try:
            write_atomically(path, export_checkpoint(checkpoint, engine, mean_actions=mean_actions))
            newer_model(path).unlink(missing_ok=True)
        except OSError as error:
            raise CorralError(f"Cannot write {path}: {error.strerror}.") from None
        log.info("Exported %s, from step %d.", path, metadata.step)
        if metadata.spec.depends_on_engine:
            engine_name = ENGINE_NAMES[engine or metadata.spec.package.engine]
            log.info("This model runs only on %s. Use --engine for the other engine.", engine_name)
