"""`corral distill`: teach a smaller network from a run's policies."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from corral.cli import mlagents_flags, run_flags
from corral.cli.commands.train import train_in_terminal
from corral.cli.display.tables import format_table
from corral.cli.display.terminal import show_logs
from corral.runtime import setting_flags
from corral.runtime.request import RunRequest, resolve_run_spec
from corral.runtime.run import check_sources
from trainer_service.core.logs import printable
from trainer_service.runs.run_folder import RunFolder

if TYPE_CHECKING:  # The command imports these late, since they import ONNX Runtime.
    from corral.evaluation.distillation import ModelReport

log = logging.getLogger(__name__)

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
        *(each for each in run_flags.LEARNER if "resume" not in str(each.name)),
        *run_flags.WORKERS,
    ],
    short_help="Teach a smaller network from a run.",
    help="Train a smaller network to act as the run in RUN_FOLDER does, until it scores as well. "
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
    from corral.evaluation.session import EvaluationRequest, as_assignments, inherited_settings

    show_logs()
    size = StudentSize(*map(values.pop, ("hidden_units", "num_layers", "max_steps")))
    teachers = find_teachers(folder := RunFolder.at(teacher), best=values.pop("best"))
    if values["run_id"] is None:
        values["run_id"] = f"{folder.run_id}-small"
        values["results_dir"] = values["results_dir"] or str(
            teacher.parent if teacher.name else ".."
        )
    inherited, own = as_assignments(inherited_settings(teacher)), values.pop("assignments")

    def request_for(scores: Mapping[str, float | None]) -> RunRequest:
        behaviors = {n: student_settings(each, size, scores.get(n)) for n, each in teachers.items()}
        assignments = [*inherited, *as_assignments({"behaviors": behaviors}), *own]
        return run_flags.read_request(config=None, assignments=assignments, **values)

    def play(sources: Sequence[str]) -> dict[str, "ModelReport"]:
        flags, assignments = (
            setting_flags.overrides(values),
            [*inherited, *(a for a in own if not a.startswith("behaviors."))],
        )
        return report_on(
            EvaluationRequest(
                sources=sources, flags=flags, assignments=assignments, environ=context.obj
            )
        )

    settings = resolve_run_spec(request_for({}), context.obj).settings
    options = settings.checkpoint_settings
    (student := RunFolder(options.results_dir, options.run_id)).check_options(options)
    check_sources(settings, student)
    log.info("Playing the teacher, to measure it.")
    before = play([f"{name}={each.path}" for name, each in teachers.items()])
    stop = train_in_terminal(
        request_for({n: each.returns.mean for n, each in before.items()}), context.obj
    )
    if stop.received is None:
        log.info("Playing the student, to measure it.")
        for name, after in play([str(student.path)]).items():
            click.echo(printable("\n".join(_describe(name, before[name], after))))
    context.exit(stop.exit_code)


def _describe(behavior: str, *reports: "ModelReport") -> list[str]:
    from corral.cli.display.evaluations import format_estimate

    rows = [
        ("mean return", *(format_estimate(each.returns) for each in reports)),
        ("steps of training", *(f"{each.model.info.step:,}" for each in reports)),
        ("weights", *(f"{each.model.weights:,}" for each in reports)),
        ("file", *(f"{each.model.nbytes / 1000:,.0f} kB" for each in reports)),
        (
            "a decision, on this CPU",
            *(f"{each.model.time_decision() * 1e6:,.0f} us" for each in reports),
        ),
    ]
    return format_table((behavior, "teacher", "student"), rows)
