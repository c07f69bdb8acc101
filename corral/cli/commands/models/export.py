"""`corral export`: write ONNX models from checkpoints."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import cloup

from corral.cli import mlagents_flags
from corral.cli.help_layout import examples, groups_first
from corral.cli.run_flags import NumberRange, flags_of, read_named_numbers
from trainer_service.core.errors import CorralError
from trainer_service.core.unity_package import ENGINE_NAMES, InferenceEngine


@groups_first("Models", "Difficulty levels")
@click.command(
    cls=mlagents_flags.Command,
    params=flags_of("export"),
    epilog=examples(
        "corral export results/first --output Assets/Models",
        "corral export results/first --skill 0.3 --skill 0.6 --skill 1",
        "corral export results/first --stat Kart/LapTime=28",
    ),
)
@cloup.argument(
    "source",
    metavar="RUN_FOLDER",
    type=click.Path(exists=True, path_type=Path),
    help="A run's folder, or one checkpoint file.",
)
@cloup.option_group(
    "Models",
    cloup.option(
        "--output",
        type=click.Path(file_okay=False, path_type=Path),
        metavar="FOLDER",
        help="Write the models in this folder.  "
        "[default: the run's folder, or beside a checkpoint file]",
    ),
    cloup.option(
        "--engine",
        type=click.Choice(list(ENGINE_NAMES), case_sensitive=False),
        help="Export for this inference engine: barracuda for com.unity.ml-agents 2.x, or sentis "
        "for 3.0 and later.  [default: the engine of the package that the run was trained with]",
    ),
)
@cloup.option_group(
    "Difficulty levels",
    cloup.option(
        "--skill",
        "shares",
        type=NumberRange(0, 1),
        multiple=True,
        metavar="SHARE",
        help="Export the policy nearest to this skill, where 0 is the run's weakest policy and 1 "
        "its best. 0.5 gives <Behavior>-skill50.onnx. The run's saved policies are first played, "
        "in --env or else in the build that you trained in.",
    ),
    cloup.option(
        "--stat",
        "stats",
        multiple=True,
        metavar="KEY=NUMBER",
        callback=read_named_numbers,
        help="As --skill, but export the policy whose stat KEY is nearest to this number. "
        "Kart/LapTime=28 gives <Behavior>-stat-LapTime28.onnx.",
    ),
    cloup.option(
        "--episodes",
        type=click.IntRange(min=0),
        default=30,
        show_default=True,
        metavar="N",
        help="With --skill or --stat, measure each policy over this many episodes. 0 plays "
        "nothing, and uses the scores from training.",
    ),
)
@click.pass_obj
def export(
    environ: Mapping[str, str],
    /,
    source: Path,
    output: Path | None,
    engine: InferenceEngine | None,
    shares: Sequence[float],
    stats: Sequence[tuple[str, float]],
    episodes: int,
    **values: Any,
) -> None:
    """Write ONNX models from a run's checkpoints.

    Each behavior gets a <Behavior>.onnx from its newest checkpoint. Use this command to put the
    models into your Unity project, or to export an older checkpoint, a model for another inference
    engine, or difficulty levels.
    """
    from corral.cli.actions.exporting import read_checkpoints, write_models
    from corral.runtime.options.values import overrides
    from trainer_service.runs.stored_run import StoredRun

    try:
        if shares or stats:
            from corral.evaluation.session import EvaluationRequest  # These import ONNX Runtime.
            from corral.evaluation.skill import choose_levels

            flags = overrides(values)
            request = EvaluationRequest(
                sources=[str(source)],
                episodes=episodes,
                mean_actions=values["mean_actions"],
                flags=flags,
                environ=environ,
            )
            checkpoints = choose_levels(StoredRun(source), shares, stats, request)
        else:
            checkpoints = read_checkpoints(source)
    except OSError as error:
        raise CorralError(f"Cannot read {error.filename}: {error.strerror}.") from None
    write_models(checkpoints, output, engine, mean_actions=values["mean_actions"])
