import io

import pytest
from rich.console import Console

from corral import BehaviorStats, Ledger, RunStats, TimeUse
from corral.cli.actions.watching import render
from corral.cli.display.chart import ASCII, plot

HOSTILE = "[red]B[/]\x1b]0;title\x07"


def test_a_chart_rises_with_its_values_and_labels_both_ranges():
    points = [(1000, -1.0), (2000, float("nan")), (9000, 3.0)]
    assert plot(points, width=23, height=2, fills=ASCII) == [
        "         3       ....##",
        "        -1 ..##########",
        "           1,000  9,000",
    ]


@pytest.mark.parametrize("size", [(100, 40), (20, 5)])
def test_names_cannot_drive_the_terminal_and_the_view_fits_it(size):
    figures = dict.fromkeys(("step", "max_steps", "episodes", "policy_version", "steps_per_s"), 9)
    behavior = BehaviorStats(training=True, mean_reward=1, losses={}, ledger=Ledger(), **figures)
    stats = RunStats(
        run_id=HOSTILE,
        state="training",
        elapsed_s=1,
        workers=1,
        behaviors={HOSTILE: behavior},
        lessons={},
        history=[],
        cursor=0,
        time=TimeUse(),
        parameters={},
    )
    console = Console(file=io.StringIO(), force_terminal=True, width=size[0], height=size[1])
    console.print(render(stats, {HOSTILE: [(1, 0.0)]}, console))
    shown = console.file.getvalue()
    assert ("\x1b" in shown, shown.count("[red]B[/]\\x1b")) == (False, 2)
    assert max(map(len, shown.splitlines())) <= size[0]
    assert len(shown.splitlines()) <= size[1]
