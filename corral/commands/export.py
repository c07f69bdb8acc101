"""`corral export`."""

import logging
from pathlib import Path

import click

from trainer_service.core.errors import CorralError
from trainer_service.learner.description import find_checkpoints, read_description
from trainer_service.learner.run_folder import write_atomically

log = logging.getLogger(__name__)


@click.command(
    short_help="Write ONNX models from a run's checkpoints.",
    help="Write <Behavior>.onnx in RUN_FOLDER from each behavior's newest checkpoint. "
    "Given one checkpoint file instead, write its model beside it.",
)
@click.argument("source", metavar="RUN_FOLDER", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="Put the models here instead.",
)
def export(source: Path, output: Path | None) -> None:
    """Export without starting an environment.

    Args:
        source: A run's folder, a behaviour's, or a checkpoint.
        output: Another folder for the models.
    """
    try:
        checkpoints = _choose_checkpoints(source)
    except OSError as error:
        raise CorralError(f"Cannot read {error.filename}: {error.strerror}.") from None
    steps = {checkpoint: read_description(checkpoint).step for checkpoint in checkpoints}

    # These import torch, which a mistake above need not wait for.
    from trainer_service.learner.checkpoint import load_policy
    from trainer_service.policy.export import export_onnx

    for checkpoint, model in checkpoints.items():
        path = (output or model.parent) / model.name
        try:
            write_atomically(path, export_onnx(load_policy(checkpoint)))
        except OSError as error:
            raise CorralError(f"Cannot write {path}: {error.strerror}.") from None
        log.info("Exported %s, from step %d.", path, steps[checkpoint])


def _choose_checkpoints(source: Path) -> dict[Path, Path]:
    """Map each checkpoint to where its model belongs."""
    if source.is_file():
        return {source: source.with_suffix(".onnx")}
    chosen = {
        found[-1]: folder.with_name(f"{folder.name}.onnx")
        for folder in (source.absolute(), *sorted(source.iterdir()))
        if (found := find_checkpoints(folder))
    }
    if chosen:
        return chosen
    for foreign in source.glob("*/checkpoint.pt"):
        return {foreign: foreign}  # Reading it will say what it is.
    raise CorralError(f"{source} has no checkpoints. Name one run's folder, such as results/ppo.")
