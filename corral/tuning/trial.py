"""One trial, as Ray Tune runs it on some node."""

from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean

from corral.runtime.request import RunRequest
from corral.runtime.run_process import RunProcess
from corral.tuning.study import Progress
from trainer_service.core.errors import CorralError
from trainer_service.core.stats.run_stats import RunStats

REPORT_EVERY_PERCENT = 5
_STOP_POLL_S = 1.0


def run_trial(
    request: RunRequest,
    environ: Mapping[str, str],
    folder: Path,
    report: Callable[[Progress], None],
    must_stop: Callable[[], bool],
) -> None:
    """Train, and report the progress. If `report` raises, the run is saved and stopped.

    Raises:
        CorralError: The run has failed, or no episode has ended.
    """
    run = RunProcess(request, environ, folder if folder.is_dir() else None)
    due = REPORT_EVERY_PERCENT

    def progress() -> Progress | None:
        measured = run.stats and _measure(run.stats)
        return measured if measured and due <= measured.percent < 100 else None

    try:
        while not run.is_over:
            run.wait_until(progress, _STOP_POLL_S)
            if must_stop():
                run.request_stop()
                run.wait_until(lambda: False)
            elif current := progress():
                report(current)
                due = (current.percent // REPORT_EVERY_PERCENT + 1) * REPORT_EVERY_PERCENT
        run.check()
        if not run.stats or run.stats.state != "finished":
            report(Progress(is_interrupted=True))
        elif final := _measure(run.stats):
            report(final.model_copy(update={"percent": 100}))
        else:
            raise CorralError(
                "It has no score: its episodes did not end, or its games had no winners. "
                "corral diagnose says which."
            )
    finally:
        run.request_stop()
        run.wait_until(lambda: False)


def _measure(stats: RunStats) -> Progress | None:
    behaviors = stats.behaviors.values()
    scores = [each.score for each in behaviors if each.score]
    if not scores:
        return None
    percent = min(100 * each.step // max(1, each.max_steps) for each in behaviors)
    lessons = sum(stats.lessons.values())
    if any(each.elo is not None for each in behaviors):
        return Progress(percent=percent, lessons=lessons)
    return Progress(
        percent=percent,
        score=fmean(score.mean for score in scores),
        lessons=lessons,
        standard_error=fmean(score.estimate.standard_error for score in scores),
    )
