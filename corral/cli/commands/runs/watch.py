"""`corral watch`: a live view of a run, with reward curves."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import click
from rich.cells import set_cell_size
from rich.console import Console
from rich.live import Live
from rich.text import Text

from corral.cli import target
from corral.cli.display import chart
from corral.cli.display.reports import describe_findings, describe_state
from corral.client import CallTimeoutError, Client, NoAnswerError
from trainer_service.core.output.logs import printable
from trainer_service.core.stats.episode_stats import CUMULATIVE_REWARD
from trainer_service.core.stats.run_stats import RunStats
from trainer_service.stats.progress import describe_progress

_MAX_CHART_LINES = 14

Curves = Mapping[str, Sequence[tuple[int, float]]]
"""Each behaviour's mean reward, by step."""


@click.command(
    params=target.parameters(),
    short_help="Watch a run live, with its reward curves.",
    help=f"Show a run until it ends, or until Ctrl-C, which leaves it running. {target.RUN_HELP}",
)
@click.option(
    "--interval",
    "interval_s",
    type=click.FloatRange(0.1, 3600),
    default=1.0,
    show_default=True,
    metavar="SECONDS",
    help="Seconds between refreshes.",
)
def watch(run: str, interval_s: float, **credentials: Any) -> None:
    console = Console()
    curves = defaultdict[str, list[tuple[int, float]]](list)
    with target.connect(run, credentials) as client, suppress(KeyboardInterrupt):
        stats = client.stats(cursor=0)
        with Live(console=console, auto_refresh=False) as live, suppress(NoAnswerError):
            while True:
                for summary in stats.history:
                    if (reward := summary.scalars.get(CUMULATIVE_REWARD)) is not None:
                        curves[summary.behavior].append((summary.step, reward))
                view = render(stats, curves, console)
                if console.is_terminal:
                    live.update(view, refresh=True)
                else:
                    console.print(view, end="\n\n")
                time.sleep(interval_s)
                stats = _next_stats(client, stats)
        click.echo("The run has ended, or no longer answers.")


def _next_stats(client: Client, last: RunStats) -> RunStats:
    try:
        return client.stats(last.cursor)
    except CallTimeoutError:
        return replace(last, state="not answering", history=[])


def render(stats: RunStats, curves: Curves, console: Console) -> Text:
    """Lay out a run's state and reward curves to fit the console. rich's markup is not parsed."""
    lines = describe_state(stats)
    warnings = {
        name: describe_findings([f for f in b.findings if f.severity == "warning"], console.width)
        for name, b in stats.behaviors.items()
    }
    free_lines = console.height - len(lines) - sum(map(len, warnings.values())) - 1
    chart_height = free_lines // max(1, len(stats.behaviors)) - 3
    fills = chart.ASCII if console.options.ascii_only else chart.BLOCKS
    for name, behavior in sorted(stats.behaviors.items()):
        latest = [] if behavior.mean_reward is None else [(behavior.step, behavior.mean_reward)]
        lines += ["", f"{name}  {describe_progress(behavior)}", *warnings[name]]
        if chart_height >= 2:
            points = [*curves.get(name, ()), *latest]
            lines += chart.plot(points, console.width, min(chart_height, _MAX_CHART_LINES), fills)
    cropped = (set_cell_size(printable(line), console.width).rstrip() for line in lines)
    return Text("\n".join(cropped))
