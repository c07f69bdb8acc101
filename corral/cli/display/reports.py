"""Run statistics as plain text. Callers must pass the text through `printable`."""

import textwrap
from collections.abc import Sequence
from datetime import timedelta
from statistics import mode

from trainer_service.core.stats.run_stats import (
    BehaviorStats,
    Finding,
    Ledger,
    RunStats,
    TimeUse,
    WorkerStats,
    WorkerTime,
)
from trainer_service.stats.progress import BOTTLENECK_ADVICE, describe_score


def describe_ledger(ledger: Ledger) -> str:
    """Format a behaviour's step ledger as one line."""
    parts = [f"{ledger.trained:,} trained", f"{ledger.buffered:,} buffered"]
    if ledger.not_training:
        parts.append(f"{ledger.not_training:,} while not training")
    discards = [f"{n:,} discarded ({reason})" for reason, n in sorted(ledger.discarded.items())]
    return f"{ledger.decisions:,} decisions: {', '.join(parts + (discards or ['0 discarded']))}"


def describe_run(run: RunStats) -> str:
    """Format the run-wide statistics, then those of each behaviour."""
    lines = describe_state(run)
    for name, behavior in sorted(run.behaviors.items()):
        rows = _behavior_rows(behavior)
        lines += ["", name, *(f"  {key:<17} {value}" for key, value in rows.items())]
        lines += describe_findings(behavior.findings)
    return "\n".join(lines)


def describe_findings(findings: Sequence[Finding], width: int = 100) -> list[str]:
    """Format findings as indented paragraphs."""
    paragraphs = (f"{each.severity.capitalize()} [{each.code}] {each.message}" for each in findings)
    wrapper = textwrap.TextWrapper(width, "  ", "    ", break_on_hyphens=False)
    return [line for paragraph in paragraphs for line in wrapper.wrap(paragraph)]


def describe_state(run: RunStats) -> list[str]:
    """Format the run-wide statistics: state, time use, lessons and parameters."""
    elapsed = timedelta(seconds=round(run.elapsed_s))
    return [
        f"{run.run_id}: {run.state}, {elapsed}, {run.workers} worker(s)",
        *(trouble.describe() for trouble in run.troubles),
        *_describe_time(run.time),
        *(_describe_lesson(run, parameter) for parameter in sorted(run.lessons)),
        *(f"{name} is set to {value:g}" for name, value in sorted(run.parameters.items())),
    ]


def describe_workers(workers: Sequence[WorkerStats]) -> str:
    lines = []
    usual = mode([worker.build for worker in workers if worker.build] or [""])
    for worker in workers:
        joined = timedelta(seconds=round(worker.connected_s))
        figures = f"{worker.steps_per_s:,.0f} steps/s, {worker.restarts} restart(s)"
        lines += [
            f"{worker.name} on {worker.host}: {figures}, joined {joined} ago",
            f"  {_describe_worker_time(worker.time)}",
            *(
                [f"  build {worker.build}{'' if worker.build == usual else ', unlike the others'}"]
                * bool(worker.build)
            ),
            *(f"  {name}: mean reward {r:.4g}" for name, r in sorted(worker.mean_rewards.items())),
            *([f"  lag {worker.lag} update(s)"] * (worker.lag is not None)),
            *([f"  last error: {worker.last_error}"] * bool(worker.last_error)),
            *(
                f"  player {player.number}: {'' if player.connected else 'not connected, '}"
                f"{player.steps_per_s:,.0f} steps/s, {player.steps:,} steps, "
                f"{player.restarts} restart(s)"
                for player in worker.players
            ),
        ]
    return "\n".join(lines) or "No worker is connected."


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
    team_metrics = {"mean group reward": behavior.mean_group_reward, "ELO": behavior.elo}
    losses = sorted(behavior.losses.items())
    figures = {
        "mean reward": behavior.mean_reward,
        **{key: value for key, value in team_metrics.items() if value is not None},
        "episode length": behavior.episode_length,
        **{tag.removeprefix("Losses/").lower(): loss for tag, loss in losses},
        "lag": behavior.lag,
    }
    return {
        "step": f"{behavior.step:,} of {behavior.max_steps:,}",
        "steps/s": f"{behavior.steps_per_s:,.0f}",
        "score": describe_score(behavior) or "-",
        **{key: "-" if value is None else f"{value:.4g}" for key, value in figures.items()},
        "policy version": str(behavior.policy_version),
        "ledger": describe_ledger(behavior.ledger),
    }
