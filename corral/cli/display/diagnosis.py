"""The report of `corral diagnose`. Callers must pass the text through `printable`."""

from collections.abc import Sequence
from dataclasses import astuple

from corral.cli.display.reports import describe_findings, describe_state
from corral.cli.display.tables import format_table
from trainer_service.core.stats.run_stats import BehaviorStats, RunStats
from trainer_service.stats.progress import describe_score

_RANGE = "min", "max", "mean", "std"


def describe_diagnosis(run: RunStats) -> str:
    lines = describe_state(run)
    for name, behavior in sorted(run.behaviors.items()):
        heading = ", ".join(filter(None, (f"step {behavior.step:,}", describe_score(behavior))))
        lines += ["", f"{name}: {heading}", *_describe_behavior(behavior)]
    return "\n".join(lines)


def _describe_behavior(behavior: BehaviorStats) -> list[str]:
    if not (behavior.sensors or behavior.findings):
        return ["  It is too early to tell: nothing has been measured, which takes an update."]
    verdict = (
        "No findings so far, but it is too early to tell."
        if behavior.is_too_early
        else "No findings."
    )
    actions = [
        (str(index), *astuple(action)[:-1], f"{action.saturation:.0%}")
        for index, action in enumerate(behavior.actions)
    ]
    choices = [
        (f"{index}, {choice}", f"{taken:.0%}", f"{masked:.0%}")
        for index, branch in enumerate(behavior.branches)
        for choice, (taken, masked) in enumerate(zip(branch.taken, branch.masked, strict=False))
    ]
    update = sorted((behavior.losses | behavior.statistics).items())
    return [
        *(describe_findings(behavior.findings) or [f"  {verdict}"]),
        *_table(("Sensor", *_RANGE), list(map(astuple, behavior.sensors))),
        *_table(("Continuous action", *_RANGE, "at -1 or 1"), actions),
        *_table(("Branch, choice", "taken", "masked"), choices),
        *_table(("Last update", ""), [(tag.partition("/")[2], value) for tag, value in update]),
    ]


def _table(header: Sequence[str], rows: Sequence[Sequence[str | float]]) -> list[str]:
    return ["", *(f"  {line}" for line in format_table(header, rows))] if rows else []
