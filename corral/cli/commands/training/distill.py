"""`corral distill`: teach a smaller network from a run's policies."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from corral.cli import mlagents_flags, run_flags
from corral.cli.commands.training.train import train_in_terminal
from corral.cli.display.logs import show_logs
from corral.cli.display.tables import format_table
from corral.runtime import setting_flags
from corral.runtime.request import RunRequest
from corral.runtime.resolution import resolve_run_spec
from corral.runtime.run import check_can_start
from trainer_service.core.output.logs import printable
from trainer_service.runs.stored_run import StoredRun

if TYPE_CHECKING:  # The command imports these late, since they import ONNX Runtime.
    from corral.evaluation.distillation import ModelReport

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
    short_help="Teach a smaller network from a run.",
    help="Train a smaller network to act as the run in RUN_FOLDER does, and score as well. "
    "The new run is beside that one, and is called NAME-small unless you give --run-id.",
)
@click.argument(
    "teacher", metavar="RUN_FOLDER", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option(
    "--hidden-units", type=click.IntRange(min=1), required=True, metavar="N", help="The student's."
)
@click.option(
    "--num-layers", type=click.IntRange(min=1), metavar="N", help="[default: the teacher's]"
)
@click.option(
    "--best", is_flag=True, help="Teach from the run's best policies instead of its last."
)
@click.option(
    "--max-steps",
    type=click.IntRange(min=1),
    metavar="N",
    help="[default: a tenth of the teacher's, from 20,000 to 2,000,000]",
)
@click.pass_context
def distill(context: click.Context, /, teacher: Path, **values: Any) -> None:
    from corral.evaluation.distillation import (
        StudentSize,
        find_teachers,
        report_on,
        student_settings,
    )
    from corral.evaluation.models import ModelFile, ModelLoader
    from corral.evaluation.session import EvaluationRequest

    show_logs()
    size = StudentSize(*map(values.pop, ("hidden_units", "num_layers", "max_steps")))
    teachers = find_teachers(run := StoredRun(teacher), best=values.pop("best"))
    if values["run_id"] is None:
        values["run_id"] = f"{run.name}-small"
        values["results_dir"] = values["results_dir"] or str(
            teacher.parent if teacher.name else ".."
        )
    own = values.pop("assignments")
    teacher_files = [ModelFile(each.path, name, run=run) for name, each in teachers.items()]
    scene = ModelLoader(0, deterministic=False).load(teacher_files).scene_settings()

    def request_for(scores: Mapping[str, float | None]) -> RunRequest:
        behaviors = {n: student_settings(each, size, scores.get(n)) for n, each in teachers.items()}
        config = {**scene, "default_settings": {"auto": True}, "behaviors": behaviors}
        return run_flags.read_request(config=config, assignments=own, **values)

    def play(sources: Sequence[str | ModelFile]) -> dict[str, "ModelReport"]:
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
    log.info("Playing the teacher, to measure it.")
    before = play(teacher_files)
    stop = train_in_terminal(
        request_for({n: each.score.mean for n, each in before.items()}), context.obj
    )
    if stop.received is None:
        log.info("Playing the student, to measure it.")
        for name, after in play([str(student.path)]).items():
            click.echo(printable("\n".join(_describe(name, before[name], after))))
    context.exit(stop.exit_code)


def _describe(behavior: str, *reports: "ModelReport") -> list[str]:
    from corral.cli.display.evaluations import format_estimate

    rows = [
        ("mean return", *(format_estimate(each.score.estimate) for each in reports)),
        ("steps of training", *(f"{each.model.info.step:,}" for each in reports)),
        ("weights", *(f"{each.model.weights:,}" for each in reports)),
        ("file", *(f"{each.model.nbytes / 1000:,.0f} kB" for each in reports)),
        (
            "a decision, on this CPU",
            *(f"{each.model.time_decision() * 1e6:,.0f} us" for each in reports),
        ),
    ]
    return format_table((behavior, "teacher", "student"), rows)
