"""The report of `corral diagnose`. Callers must pass the text through `printable`."""

from collections.abc import Iterable, Iterator, Sequence

from corral.cli.display.reports import describe_findings, describe_state
from corral.cli.display.tables import format_table
from trainer_service.core.stats.run_stats import BehaviorStats, RunStats
from trainer_service.stats.progress import describe_scene_stats, describe_score

_Row = Sequence[str | float]

_RANGE_COLUMNS = ("min", "max", "mean", "std")
_CHANGE = "change per decision"


def describe_diagnosis(run: RunStats) -> str:
    lines = describe_state(run)
    for name, behavior in sorted(run.behaviors.items()):
        heading = f"{name}: step {behavior.step:,}"
        if score := describe_score(behavior):
            heading += f", {score}"
        lines += ["", heading, *_describe_behavior(behavior)]
    return "\n".join(lines)


def _describe_behavior(behavior: BehaviorStats) -> list[str]:
    if not (behavior.sensors or behavior.findings):
        return ["  It is too early to tell: nothing is measured before the first update."]
    return [
        *_describe_verdict(behavior),
        *_table(("Scene's stat", "mean"), describe_scene_stats(behavior).items()),
        *_table(("Sensor", *_RANGE_COLUMNS), _sensor_rows(behavior)),
        *_table(
            ("Continuous action", *_RANGE_COLUMNS, "at -1 or 1", _CHANGE), _action_rows(behavior)
        ),
        *_table(
            ("Branch, choice", "taken", "masked", "likeliest", _CHANGE), _choice_rows(behavior)
        ),
        *_table(("Last update", ""), _update_rows(behavior)),
    ]


def _describe_verdict(behavior: BehaviorStats) -> list[str]:
    if behavior.findings:
        return describe_findings(behavior.findings)
    if behavior.is_too_early:
        return ["  No findings so far, but it is too early to tell."]
    return ["  No findings."]


def _sensor_rows(behavior: BehaviorStats) -> Iterator[_Row]:
    for sensor in behavior.sensors:
        yield sensor.name, sensor.min, sensor.max, sensor.mean, sensor.std


def _action_rows(behavior: BehaviorStats) -> Iterator[_Row]:
    for index, action in enumerate(behavior.actions):
        saturation = f"{action.saturation:.0%}"
        change = "-" if action.change is None else action.change
        yield str(index), action.min, action.max, action.mean, action.std, saturation, change


def _choice_rows(behavior: BehaviorStats) -> Iterator[_Row]:
    for index, branch in enumerate(behavior.branches):
        shares = zip(branch.taken, branch.masked, strict=False)
        for choice, (taken, masked) in enumerate(shares):
            likeliest = f"{branch.likeliest[choice]:.0%}" if choice < len(branch.likeliest) else "-"
            change = "" if choice or branch.change is None else f"{branch.change:.0%}"
            yield f"{index}, {choice}", f"{taken:.0%}", f"{masked:.0%}", likeliest, change


def _update_rows(behavior: BehaviorStats) -> Iterator[_Row]:
    by_tag = behavior.losses | behavior.statistics
    for tag, value in sorted(by_tag.items()):
        _category, _, name = tag.partition("/")
        yield name, value


def _table(header: Sequence[str], rows: Iterable[_Row]) -> list[str]:
    """Return an indented table after a blank line, or nothing if there are no rows."""
    rows = list(rows)
    if not rows:
        return []
    indented = [f"  {line}" for line in format_table(header, rows)]
    return ["", *indented]
