"""The live view of `corral watch`."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

import click
from rich.cells import set_cell_size
from rich.console import Console
from rich.live import Live
from rich.text import Text

from corral.cli.display import chart
from corral.cli.display.reports import describe_findings, describe_state
from corral.client import CallTimeoutError, Client, NoAnswerError
from trainer_service.core.output.logs import printable
from trainer_service.core.stats.episode_stats import CUMULATIVE_REWARD
from trainer_service.core.stats.run_stats import BehaviorStats, RunStats
from trainer_service.stats.progress import describe_progress

_MIN_CHART_LINES = 2
_MAX_CHART_LINES = 14
_LINES_AROUND_CHART = 3  # a blank line, the behaviour's progress and the step labels

Curves = Mapping[str, Sequence[tuple[int, float]]]
"""Each behaviour's mean reward, by step."""


def watch_run(client: Client, interval_s: float) -> None:
    """Show the run until it ends, or until Ctrl-C."""
    with suppress(KeyboardInterrupt):
        stats = client.stats(cursor=0)  # Only here is it an error that the run does not answer.
        with suppress(NoAnswerError):
            _refresh_forever(client, stats, interval_s)
        click.echo("The run has ended, or no longer answers.")


def _refresh_forever(client: Client, stats: RunStats, interval_s: float) -> NoReturn:
    console = Console()
    curves: dict[str, list[tuple[int, float]]] = defaultdict(list)
    with Live(console=console, auto_refresh=False) as live:
        while True:
            for summary in stats.history:
                if CUMULATIVE_REWARD in summary.scalars:
                    reward = summary.scalars[CUMULATIVE_REWARD]
                    curves[summary.behavior].append((summary.step, reward))
            view = render(stats, curves, console)
            if console.is_terminal:
                live.update(view, refresh=True)
            else:
                console.print(view, end="\n\n")
            time.sleep(interval_s)
            stats = _next_stats(client, stats)


def _next_stats(client: Client, last: RunStats) -> RunStats:
    try:
        return client.stats(last.cursor)
    except CallTimeoutError:
        return replace(last, state="not answering", history=[])


def render(stats: RunStats, curves: Curves, console: Console) -> Text:
    """Lay out a run's state and reward curves to fit the console. rich's markup is not parsed."""
    lines = describe_state(stats)
    warnings = {
        name: _describe_warnings(behavior, console.width)
        for name, behavior in stats.behaviors.items()
    }
    warning_lines = sum(map(len, warnings.values()))
    free_lines = console.height - len(lines) - warning_lines - 1  # The cursor takes a line.
    lines_per_behavior = free_lines // max(1, len(stats.behaviors))
    chart_height = min(lines_per_behavior - _LINES_AROUND_CHART, _MAX_CHART_LINES)
    fills = chart.ASCII if console.options.ascii_only else chart.BLOCKS

    for name, behavior in sorted(stats.behaviors.items()):
        lines += ["", f"{name}  {describe_progress(behavior)}", *warnings[name]]
        points = list(curves.get(name, ()))
        if behavior.mean_reward is not None:
            points.append((behavior.step, behavior.mean_reward))
        if chart_height >= _MIN_CHART_LINES:
            lines += chart.plot(points, console.width, chart_height, fills)
    cropped = [set_cell_size(printable(line), console.width).rstrip() for line in lines]
    return Text("\n".join(cropped))


def _describe_warnings(behavior: BehaviorStats, width: int) -> list[str]:
    warnings = [finding for finding in behavior.findings if finding.severity == "warning"]
    return describe_findings(warnings, width)
