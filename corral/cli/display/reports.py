"""Run statistics as plain text. Callers must pass the text through `printable`."""

import textwrap
from collections.abc import Iterator, Sequence
from datetime import timedelta
from statistics import mode

from trainer_service.core.stats.run_stats import (
    BehaviorStats,
    Finding,
    Ledger,
    PlayerStats,
    RunStats,
    TimeUse,
    WorkerStats,
    WorkerTime,
)
from trainer_service.stats.progress import (
    BOTTLENECK_ADVICE,
    describe_scene_stats,
    describe_score,
    describe_win_rates,
)

_NO_VALUE = "-"


_DISCARD_REASONS = {
    "reset_or_crash": "cut short by a reset or a crash",
    "worker_left": "cut short as their worker left",
    "link_lost": "lost with a connection",
    "invalid_value": "invalid values",
    "rolled_back": "in an update that was undone",
    "not_in_checkpoint": "not yet trained on at a resume",
}


def describe_ledger(ledger: Ledger) -> str:
    """Format a behaviour's step ledger as one line."""
    parts = [f"{ledger.trained:,} trained", f"{ledger.buffered:,} buffered"]
    if ledger.not_training:
        parts.append(f"{ledger.not_training:,} while not training")
    for reason, count in sorted(ledger.discarded.items()):
        parts.append(f"{count:,} discarded ({_DISCARD_REASONS.get(reason, reason)})")
    if not ledger.discarded:
        parts.append("0 discarded")
    return f"{ledger.decisions:,} decisions: {', '.join(parts)}"


def describe_run(run: RunStats) -> str:
    """Format the run-wide statistics, then those of each behaviour."""
    lines = describe_state(run)
    for name, behavior in sorted(run.behaviors.items()):
        lines += ["", name]
        lines += [f"  {label:<17} {value}" for label, value in _behavior_rows(behavior).items()]
        lines += [f"  {key:<17} {text}" for key, text in describe_scene_stats(behavior).items()]
        lines += describe_findings(behavior.findings)
    return "\n".join(lines)


def describe_findings(findings: Sequence[Finding], width: int = 100) -> list[str]:
    """Format findings as indented paragraphs."""
    wrapper = textwrap.TextWrapper(
        width, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
    )
    lines = []
    for finding in findings:
        lines += wrapper.wrap(f"{finding.severity.capitalize()} [{finding.code}] {finding.message}")
    return lines


def describe_state(run: RunStats) -> list[str]:
    """Format the run-wide statistics: state, time use, lessons and parameters."""
    elapsed = timedelta(seconds=round(run.elapsed_s))
    return [
        f"{run.run_id}: {run.state}, {elapsed}, {run.workers} worker(s)",
        *(trouble.describe() for trouble in run.troubles),
        *_describe_time(run.time),
        *(_describe_lesson(run, parameter) for parameter in sorted(run.lessons)),
        *(f"{name} is steered to {value:.3g}" for name, value in sorted(run.steered.items())),
        *(f"{name} is set to {value:g}" for name, value in sorted(run.parameters.items())),
    ]


def describe_workers(workers: Sequence[WorkerStats]) -> str:
    if not workers:
        return "No worker is connected."
    builds = [worker.build for worker in workers if worker.build]
    usual_build = mode(builds) if builds else None
    lines: list[str] = []
    for worker in workers:
        lines += _describe_worker(worker, usual_build)
    return "\n".join(lines)


def _describe_worker(worker: WorkerStats, usual_build: str | None) -> Iterator[str]:
    joined = timedelta(seconds=round(worker.connected_s))
    figures = f"{worker.steps_per_s:,.0f} steps/s, {worker.restarts} restart(s)"
    yield f"{worker.name} on {worker.host}: {figures}, joined {joined} ago"
    yield f"  {_describe_worker_time(worker.time)}"
    if worker.build:
        remark = "" if worker.build == usual_build else ", unlike the others"
        yield f"  build {worker.build}{remark}"
    for behavior, reward in sorted(worker.mean_rewards.items()):
        yield f"  {behavior}: mean reward {reward:.4g}"
    if worker.lag is not None:
        yield f"  lag {worker.lag} update(s)"
    if worker.last_error:
        yield f"  last error: {worker.last_error}"
    for player in worker.players:
        yield f"  player {player.number}: {_describe_player(player)}"


def _describe_player(player: PlayerStats) -> str:
    figures = (
        f"{player.steps_per_s:,.0f} steps/s, {player.steps:,} steps, {player.restarts} restart(s)"
    )
    return figures if player.connected else f"not connected, {figures}"


def _describe_lesson(run: RunStats, parameter: str) -> str:
    lesson = run.current_lessons.get(parameter)
    detail = f", {lesson.name}, with the value {lesson.value}" if lesson else ""
    return f"Lesson of {parameter}: {run.lessons[parameter]}{detail}"


def _describe_time(time: TimeUse) -> list[str]:
    if not time.limit:
        return []
    return [
        f"Workers: {_describe_worker_time(time.workers)}. Learner: updating {time.updating:.0%}.",
        f"Limited by {BOTTLENECK_ADVICE.get(time.limit, time.limit)}.",
    ]


def _describe_worker_time(time: WorkerTime) -> str:
    return (
        f"environment {time.environment:.0%}, inference {time.inference:.0%}, "
        f"waiting {time.waiting:.0%}"
    )


def _behavior_rows(behavior: BehaviorStats) -> dict[str, str]:
    rows = {
        "step": f"{behavior.step:,} of {behavior.max_steps:,}",
        "steps/s": f"{behavior.steps_per_s:,.0f}",
        "score": describe_score(behavior) or _NO_VALUE,
        "mean reward": _format_figure(behavior.mean_reward),
    }
    if behavior.mean_group_reward is not None:
        rows["mean group reward"] = _format_figure(behavior.mean_group_reward)
    if behavior.elo is not None:
        rows["ELO"] = _format_figure(behavior.elo)
    rows |= describe_win_rates(behavior)
    rows["episode length"] = _format_figure(behavior.episode_length)
    for tag, loss in sorted(behavior.losses.items()):
        label = tag.removeprefix("Losses/").lower()
        rows[label] = _format_figure(loss)
    rows["lag"] = _format_figure(behavior.lag)
    rows["policy version"] = str(behavior.policy_version)
    rows["ledger"] = describe_ledger(behavior.ledger)
    return rows


def _format_figure(value: float | None) -> str:
    return _NO_VALUE if value is None else f"{value:.4g}"
