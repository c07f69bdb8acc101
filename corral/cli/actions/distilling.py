"""What `corral distill` does: measure the teacher, train the student, and compare the two."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import click

from corral.cli.display.evaluations import describe_distillation
from corral.cli.foreground import train_in_terminal
from corral.evaluation.distillation import StudentSize, find_teachers, report_on, student_settings
from corral.evaluation.models import ModelFile, ModelLoader
from corral.evaluation.session import EvaluationRequest
from corral.runtime.preflight import check_can_start
from corral.runtime.request import RunRequest
from corral.runtime.resolution import resolve_run_spec
from trainer_service.core.output.logs import printable
from trainer_service.runs.stored_run import StoredRun

log = logging.getLogger(__name__)


def teach_student(
    teacher: StoredRun,
    size: StudentSize,
    *,
    best: bool,
    request_for: Callable[[dict[str, Any]], RunRequest],
    evaluation: EvaluationRequest,
) -> int:
    """Train a student, print how it compares with the teacher, and return the exit code.

    Args:
        request_for: Adds the user's flags to the student's configuration.
        evaluation: How to play the teacher and the student. Its sources are replaced.
    """
    frozen = teacher.frozen_models()
    teachers = find_teachers(teacher, best=best).items()
    checkpoints = {name: checkpoint for name, checkpoint in teachers if name not in frozen}
    teacher_files = [
        ModelFile(checkpoint.path, behavior, run=teacher)
        for behavior, checkpoint in checkpoints.items()
    ]
    teacher_files += [ModelFile(path, behavior) for behavior, path in frozen.items()]
    scene = ModelLoader(0, deterministic=False).load(teacher_files).scene_settings()

    def student_request(targets: Mapping[str, float]) -> RunRequest:
        behaviors = {
            behavior: student_settings(checkpoint, size, targets.get(behavior))
            for behavior, checkpoint in checkpoints.items()
        }
        behaviors |= {behavior: {"frozen_model": str(path)} for behavior, path in frozen.items()}
        return request_for({**scene, "default_settings": {"auto": True}, "behaviors": behaviors})

    # Report a mistake in the flags now, and not after the teacher has played.
    settings = resolve_run_spec(student_request({}), evaluation.environ).settings
    location = settings.checkpoint_settings
    student = StoredRun.named(location.results_dir, location.run_id)
    check_can_start(settings)

    log.info("Playing the teacher to measure its score.")
    teacher_reports = report_on(replace(evaluation, sources=teacher_files))
    teacher_scores = {behavior: report.score.mean for behavior, report in teacher_reports.items()}
    stop = train_in_terminal(student_request(teacher_scores), evaluation.environ)
    if stop.received is None:
        log.info("Playing the student to measure its score.")
        student_reports = report_on(replace(evaluation, sources=[str(student.path)]))
        for behavior in sorted(student_reports.keys() - frozen.keys()):
            reports = teacher_reports[behavior], student_reports[behavior]
            table = describe_distillation(behavior, *reports)
            click.echo(printable(table))
    return stop.exit_code
