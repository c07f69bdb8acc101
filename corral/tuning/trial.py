"""Training one trial in a process of its own, on this machine or on a cluster's node."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from corral.runtime.request import RunRequest
from corral.runtime.run_process import RunProcess
from corral.runtime.sizing import CORES_VARIABLE
from corral.tuning.records import STAGE_PERCENT, Measurement, StatGoal
from trainer_service.config.base import nearest_name
from trainer_service.core.errors import CorralError
from trainer_service.core.scoring.limits import total_excess
from trainer_service.core.stats.run_stats import RunStats
from trainer_service.runs.stored_run import StoredRun

GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"

_POLL_S = 0.2
_SAVE_TIMEOUT_S = 120.0
_STAT_ERROR = 0.05  # of its size. A run does not measure the standard error of a stat.


@dataclass(frozen=True)
class TrialJob:
    """Everything that a machine needs to know to train a trial.

    Attributes:
        folder: The trial's results folder.
        working_folder: The search's working folder, in which the request's relative paths start.
    """

    request: RunRequest
    folder: Path
    working_folder: Path
    goal: StatGoal | None = None


def limited_environ(environ: Mapping[str, str], cores: int, gpus: list[str]) -> dict[str, str]:
    """Add the variables with which a run plans for this many cores, and sees only these GPUs."""
    visible_gpus = ",".join(gpus) or "-1"  # Windows takes an empty variable for a missing one.
    return {**environ, CORES_VARIABLE: str(cores), GPUS_VARIABLE: visible_gpus}


def train(
    job: TrialJob, environ: Mapping[str, str], must_stop: Callable[[], bool]
) -> Iterator[Measurement]:
    """Train a trial, and yield a measurement for each stage. A stopped trial has no final one.

    The run saves and exits when this process ends, even by a kill.

    Raises:
        CorralError: The run has failed, or has no score.
    """
    _wait_for_earlier_run(job.folder, must_stop)
    if must_stop():
        return
    working_folder = job.working_folder if job.working_folder.is_dir() else None
    run = RunProcess(job.request, environ, working_folder, forwards_logs=False)
    try:
        yield from _measure_stages(run, job.goal, must_stop)
    finally:
        run.request_stop()
        run.wait_until(lambda: run.is_over)
    run.check()
    if run.stats is None or run.stats.state != "finished":
        return
    final = _measure(run.stats, job.goal)
    if final is None and job.goal:
        scores = (each.score for each in run.stats.behaviors.values())
        nearest = nearest_name(job.goal.stat, [key for s in scores if s for key in s.stats])
        hint = f" Did you mean {nearest!r}?" if nearest else ""
        raise CorralError(f"The trial's last episodes did not record {job.goal.stat!r}.{hint}")
    if final is None:
        raise CorralError(
            "The trial has no score: its episodes did not end, or its games had no winners. "
            "corral diagnose says which."
        )
    yield final.model_copy(update={"percent": 100})


def _wait_for_earlier_run(folder: Path, must_stop: Callable[[], bool]) -> None:
    """Wait while the trial is still saving, as it is for a moment after its search was killed."""
    deadline_s = time.monotonic() + _SAVE_TIMEOUT_S
    while StoredRun(folder).live_address() and time.monotonic() < deadline_s and not must_stop():
        time.sleep(_POLL_S)


def _measure_stages(
    run: RunProcess, goal: StatGoal | None, must_stop: Callable[[], bool]
) -> Iterator[Measurement]:
    due_percent = STAGE_PERCENT
    while not (run.is_over or must_stop()):
        stats = run.stats
        measurement = _measure(stats, goal) if stats else None
        if measurement and due_percent <= measurement.percent < 100:
            yield measurement
            due_percent = measurement.stage + STAGE_PERCENT
        run.wait_until(lambda: run.is_over, _POLL_S)


def _measure(stats: RunStats, goal: StatGoal | None) -> Measurement | None:
    """Summarise a run's statistics, or return None if no behaviour has a score yet."""
    behaviors = stats.behaviors.values()
    scores = [behavior.score for behavior in behaviors if behavior.score]
    if not scores:
        return None
    percent = min(100 * behavior.step // max(1, behavior.max_steps) for behavior in behaviors)
    lessons = sum(stats.lessons.values())
    excess = sum(total_excess(each.limits, each.score.stats) for each in behaviors if each.score)
    measured = Measurement(percent=percent, lessons=lessons, excess=excess)
    if goal:
        values = [score.stats[goal.stat] for score in scores if goal.stat in score.stats]
        if not values:
            return None
        score = goal.sign * fmean(values)
        error = _STAT_ERROR * abs(score)
    elif any(behavior.elo is not None for behavior in behaviors):
        return measured
    else:
        score = fmean(each.score.mean - each.steered_reward for each in behaviors if each.score)
        error = fmean(each.estimate.standard_error for each in scores)
    return measured.model_copy(update={"score": score, "standard_error": error})
