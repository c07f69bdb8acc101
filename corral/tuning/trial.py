"""One trial, as Ray Tune runs it on some node."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean

from corral.runtime.request import RunRequest
from corral.runtime.run_process import RunProcess
from corral.tuning.study import Progress
from trainer_service.core.errors import CorralError
from trainer_service.core.run_stats import BehaviorStats, RunStats
from trainer_service.stats.recent_episodes import RECENT_EPISODES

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
            raise CorralError("No episode has ended. Set Max Step on the Agent.")
    finally:
        run.request_stop()
        run.wait_until(lambda: False)


def _measure(stats: RunStats) -> Progress | None:
    scores = [score for each in stats.behaviors.values() if (score := _score(each)) is not None]
    if not scores:
        return None
    percent = min(100 * each.step // max(1, each.max_steps) for each in stats.behaviors.values())
    errors = (
        (each.reward_std or 0) / math.sqrt(min(max(1, each.episodes), RECENT_EPISODES))
        for each in stats.behaviors.values()
    )
    lessons = sum(stats.lessons.values())
    return Progress(
        percent=percent, score=fmean(scores), lessons=lessons, standard_error=fmean(errors)
    )


def _score(behavior: BehaviorStats) -> float | None:
    if behavior.elo is not None or behavior.mean_reward is None:
        return behavior.elo
    return behavior.mean_reward + (behavior.mean_group_reward or 0.0)
