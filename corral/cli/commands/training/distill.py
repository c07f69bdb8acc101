"""`corral distill`: teach a smaller network from a run's policies."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import cloup

from corral.cli import mlagents_flags, run_flags
from corral.cli.display.logs import show_logs
from corral.cli.help_layout import examples, groups_first
from corral.runtime import setting_flags
from trainer_service.core.output.logs import printable

log = logging.getLogger(__name__)

_RESUMING = ("auto_resume", "resume_from", "fresh_flags")
_NOT_FOR_A_STUDENT = {
    "--resume",
    "--initialize-from",
    "--keep-lesson",
    "--changed-at",
    "--inference",
    "--load",
    "--train",
}


@groups_first("The student")
@click.command(
    cls=mlagents_flags.Command,
    params=[
        *mlagents_flags.options(lambda name: name not in _NOT_FOR_A_STUDENT),
        run_flags.SET,
        run_flags.TARGET_REWARD,
        run_flags.EXPORT_TO,
        *(each for each in run_flags.LEARNER if each.name not in _RESUMING),
        *run_flags.WORKERS,
    ],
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
def distill(context: click.Context, /, teacher: Path, **values: Any) -> None:
    """Teach a smaller network to act like a trained run.

    The smaller network, or student, costs your game less time for each decision. At the end, a
    table compares the student's score and size with the teacher's.

    The student is a new run beside the teacher's folder, with the teacher's name and "-small",
    unless you give --run-id.
    """
    from corral.cli.commands.training.train import train_in_terminal
    from corral.cli.display.evaluations import describe_distillation
    from corral.evaluation.distillation import (
        ModelReport,
        StudentSize,
        find_teachers,
        report_on,
        student_settings,
    )
    from corral.evaluation.models import ModelFile, ModelLoader
    from corral.evaluation.session import EvaluationRequest
    from corral.runtime.request import RunRequest
    from corral.runtime.resolution import resolve_run_spec
    from corral.runtime.run import check_can_start
    from trainer_service.runs.stored_run import StoredRun

    show_logs()
    size = StudentSize(
        values.pop("hidden_units"), values.pop("num_layers"), values.pop("max_steps")
    )
    run = StoredRun(teacher)
    teachers = find_teachers(run, best=values.pop("best"))
    if values["run_id"] is None:
        values["run_id"] = f"{run.name}-small"
        beside_teacher = teacher.parent if teacher.name else Path("..")  # "." has no name.
        values["results_dir"] = values["results_dir"] or str(beside_teacher)
    own = values.pop("assignments")
    teacher_files = [ModelFile(each.path, name, run=run) for name, each in teachers.items()]
    scene = ModelLoader(0, deterministic=False).load(teacher_files).scene_settings()

    def request_for(scores: Mapping[str, float | None]) -> RunRequest:
        behaviors = {
            name: student_settings(checkpoint, size, scores.get(name))
            for name, checkpoint in teachers.items()
        }
        config = {**scene, "default_settings": {"auto": True}, "behaviors": behaviors}
        return run_flags.read_request(config=config, assignments=own, **values)

    def play(sources: Sequence[str | ModelFile]) -> dict[str, ModelReport]:
        flags = setting_flags.overrides(values)
        assignments = [each for each in own if not each.startswith("behaviors.")]
        return report_on(
            EvaluationRequest(
                sources=sources, flags=flags, assignments=assignments, environ=context.obj
            )
        )

    settings = resolve_run_spec(request_for({}), context.obj).settings
    options = settings.checkpoint_settings
    student = StoredRun.named(options.results_dir, options.run_id)
    check_can_start(settings)
    log.info("Playing the teacher to measure its score.")
    teacher_reports = play(teacher_files)
    teacher_scores = {name: report.score.mean for name, report in teacher_reports.items()}
    stop = train_in_terminal(request_for(teacher_scores), context.obj)
    if stop.received is None:
        log.info("Playing the student to measure its score.")
        student_reports = play([str(student.path)])
        for name, student_report in student_reports.items():
            table = describe_distillation(name, teacher_reports[name], student_report)
            click.echo(printable(table))
    context.exit(stop.exit_code)
