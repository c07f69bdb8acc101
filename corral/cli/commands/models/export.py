"""`corral export`: write ONNX models from checkpoints."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from corral.cli import mlagents_flags
from corral.cli.run_flags import NumberRange, flags_of
from corral.runtime.options.values import overrides
from trainer_service.core.errors import CorralError
from trainer_service.core.output.files import write_atomically
from trainer_service.core.unity_package import ENGINE_NAMES, InferenceEngine
from trainer_service.runs.stored_run import Checkpoint, StoredRun, newer_model, read_checkpoint

log = logging.getLogger(__name__)


@click.command(
    cls=mlagents_flags.Command,
    params=flags_of("export"),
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
    help="Instead export the policy nearest to this share of the way from the run's weakest to "
    "its best: 0.5 gives <Behavior>-skill50.onnx. The kept policies are first played, in --env or "
    "else in the build that you trained in.",
)
@click.option(
    "--episodes",
    type=click.IntRange(min=0),
    default=30,
    show_default=True,
    metavar="N",
    help="With --skill, how many each policy plays. 0 uses the scores from training.",
)
@click.pass_obj
def export(
    environ: Mapping[str, str],
    /,
    source: Path,
    output: Path | None,
    engine: InferenceEngine | None,
    shares: Sequence[float],
    episodes: int,
    **values: Any,
) -> None:
    try:
        if shares:
            from corral.evaluation.session import EvaluationRequest  # These import ONNX Runtime.
            from corral.evaluation.skill import choose_by_skill

            flags = overrides(values)
            request = EvaluationRequest(
                sources=[str(source)], episodes=episodes, flags=flags, environ=environ
            )
            checkpoints = choose_by_skill(StoredRun(source), shares, request)
        else:
            checkpoints = _read_checkpoints(source)
    except OSError as error:
        raise CorralError(f"Cannot read {error.filename}: {error.strerror}.") from None

    # Import torch late, so that the errors above are reported quickly.
    from trainer_service.saving.export import export_checkpoint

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
    run = StoredRun(source)
    names = run.behaviors
    if not names and (outer := StoredRun.containing(source)):  # It is one behaviour's folder.
        run = outer
        names = [run.behavior_of_folder(source.absolute())]
    checkpoints = {
        run.model_path(name): newest for name in names if (newest := run.newest_checkpoint(name))
    }
    if checkpoints:
        return checkpoints
    for mlagents_checkpoint in filter(None, map(run.mlagents_checkpoint, names)):
        read_checkpoint(mlagents_checkpoint)  # Raises an error that says what kind of file this is.
    raise CorralError(f"{source} has no checkpoints. Name one run's folder, such as results/ppo.")
