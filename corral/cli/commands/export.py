"""`corral export`: write ONNX models from checkpoints."""

import logging
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

from corral.cli.run_flags import NumberRange
from trainer_service.core.errors import CorralError
from trainer_service.core.files import write_atomically
from trainer_service.core.unity_package import ENGINE_NAMES, InferenceEngine
from trainer_service.runs.checkpoint import Checkpoint, read_checkpoint, read_newest
from trainer_service.runs.file_names import newer_model
from trainer_service.runs.run_folder import RunFolder
from trainer_service.runs.skill_levels import read_levels, skill_shares

log = logging.getLogger(__name__)

_FAR_SHARE = 0.2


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
@click.option(
    "--engine",
    type=click.Choice(list(ENGINE_NAMES), case_sensitive=False),
    help="What will run the models: barracuda for com.unity.ml-agents 2.x, or sentis for 3.0 and "
    "later. By default, the engine of the package that the run was trained with.",
)
@click.option(
    "--skill",
    "shares",
    type=NumberRange(0, 1),
    multiple=True,
    metavar="SHARE",
    help="Instead export the policy nearest to this share of the way from the run's first score to "
    "its best: 0.5 gives <Behavior>-skill50.onnx.",
)
def export(
    source: Path, output: Path | None, engine: InferenceEngine | None, shares: Sequence[float]
) -> None:
    try:
        checkpoints = _choose_by_skill(source, shares) if shares else _read_checkpoints(source)
    except OSError as error:
        raise CorralError(f"Cannot read {error.filename}: {error.strerror}.") from None

    # Import torch late, so that the errors above are reported quickly.
    from trainer_service.restore.tensors import export_checkpoint

    for model_path, checkpoint in checkpoints.items():
        metadata = checkpoint.metadata
        path = (output or model_path.parent) / model_path.name
        try:
            write_atomically(path, export_checkpoint(checkpoint, engine))
            newer_model(path).unlink(missing_ok=True)
        except OSError as error:
            raise CorralError(f"Cannot write {path}: {error.strerror}.") from None
        log.info("Exported %s, from step %d.", path, metadata.step)
        if metadata.spec.depends_on_engine:
            engine_name = ENGINE_NAMES[engine or metadata.spec.package.engine]
            log.info("It runs only on %s. Use --engine for the other engine.", engine_name)


def _read_checkpoints(source: Path) -> dict[Path, Checkpoint]:
    """Read a checkpoint file, or each behaviour's newest in a folder. Keys are the ONNX paths."""
    if source.is_file():
        return {source.with_suffix(".onnx"): read_checkpoint(source)}
    checkpoints = {
        folder.with_name(f"{folder.name}.onnx"): newest
        for folder in (source.absolute(), *sorted(source.iterdir()))
        if (newest := read_newest(folder))
    }
    if checkpoints:
        return checkpoints
    for mlagents_checkpoint in source.glob("*/checkpoint.pt"):
        read_checkpoint(mlagents_checkpoint)  # Raises an error that says what kind of file this is.
    raise CorralError(f"{source} has no checkpoints. Name one run's folder, such as results/ppo.")


def _choose_by_skill(run: Path, shares: Sequence[float]) -> dict[Path, Checkpoint]:
    folder, chosen = RunFolder.at(run), {}
    for name in [name for name in folder.stems if folder.best_checkpoint(name).exists()]:
        directory = run / folder.stems[name]
        levels = read_levels(directory, read_checkpoint(folder.best_checkpoint(name)))
        places, scores = skill_shares(levels), [each.metadata.score for each in levels]
        for share in shares:
            nearest = int(np.abs(np.subtract(places, share)).argmin())
            chosen[directory / f"{directory.name}-skill{share * 100:.0f}.onnx"] = levels[nearest]
            log.log(
                logging.WARNING if abs(places[nearest] - share) > _FAR_SHARE else logging.INFO,
                "The policy of %s nearest to %g is at %.2f: it scored %.4g, between %.4g and %.4g.",
                *(name, share, places[nearest], scores[nearest], scores[0], scores[-1]),
            )
    if not chosen:
        raise CorralError(
            f"--skill needs the folder of a run that has played 100 episodes, and {run} is none."
        )
    return chosen
