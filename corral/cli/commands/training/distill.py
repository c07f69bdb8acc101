"""`corral distill`: teach a smaller network from a run's policies."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import cloup

from corral.cli import mlagents_flags, run_flags
from corral.cli.display.logs import show_logs
from corral.cli.help_layout import examples, groups_first


@groups_first("The student")
@click.command(
    cls=mlagents_flags.Command,
    params=run_flags.flags_of("distill"),
    epilog=examples("corral distill results/first --hidden-units 32 --env Builds/Game"),
)
@cloup.argument(
    "teacher",
    metavar="RUN_FOLDER",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The folder of the trained run, which is the teacher.",
)
@cloup.option_group(
    "The student",
    cloup.option(
        "--hidden-units",
        type=click.IntRange(min=1),
        required=True,
        metavar="N",
        help="Give each of the student's layers this many units.",
    ),
    cloup.option(
        "--num-layers",
        type=click.IntRange(min=1),
        metavar="N",
        help="Give the student this many layers.  [default: as many as the teacher has]",
    ),
    cloup.option(
        "--best", is_flag=True, help="Learn from the run's best policies instead of its last."
    ),
    cloup.option(
        "--max-steps",
        type=click.IntRange(min=1),
        metavar="N",
        help="Train the student for at most this many steps.  "
        "[default: a tenth of the teacher's steps, from 20,000 to 2,000,000]",
    ),
)
@click.pass_context
def distill(
    context: click.Context,
    /,
    teacher: Path,
    hidden_units: int,
    num_layers: int | None,
    best: bool,
    max_steps: int | None,
    assignments: Sequence[str],
    **values: Any,
) -> None:
    """Teach a smaller network to act like a trained run.

    The smaller network, or student, costs your game less time for each decision. At the end, a
    table compares the student's score and size with the teacher's.

    The student is a new run beside the teacher's folder, with the teacher's name and "-small",
    unless you give --run-id.
    """
    from corral.cli.actions.distilling import teach_student
    from corral.evaluation.distillation import StudentSize
    from corral.evaluation.session import EvaluationRequest
    from corral.runtime.options.values import overrides
    from corral.runtime.request import RunRequest
    from trainer_service.runs.stored_run import StoredRun

    show_logs()
    run = StoredRun(teacher)
    if values["run_id"] is None:
        values["run_id"] = f"{run.name}-small"
        beside_teacher = teacher.parent if teacher.name else Path("..")  # "." has no name.
        values["results_dir"] = values["results_dir"] or str(beside_teacher)

    def request_for(config: dict[str, Any]) -> RunRequest:
        return run_flags.read_request(config=config, assignments=assignments, **values)

    flags = overrides(values)
    scene_assignments = [text for text in assignments if not text.startswith("behaviors.")]
    evaluation = EvaluationRequest(
        sources=[], flags=flags, assignments=scene_assignments, environ=context.obj
    )
    size = StudentSize(hidden_units, num_layers, max_steps)
    exit_code = teach_student(run, size, best=best, request_for=request_for, evaluation=evaluation)
    context.exit(exit_code)
