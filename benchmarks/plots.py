"""The pictures of `make bench`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.race import Curve

_COLOURS = {
    "corral": "#0072b2",
    "--auto": "#0072b2",
    "doing nothing": "#888888",
    "Sample Factory": "#009e73",
    "RLlib": "#cc79a7",
}
_OTHERS_COLOUR = "#d55e00"
_MAX_COLUMNS = 3


def learning(
    tasks: Mapping[str, Mapping[str, Sequence[Curve]]], axis: str, label: str, path: Path
) -> None:
    """Plot every seed's reward.

    Args:
        tasks: Curves by task and by trainer.
        axis: The field of `Curve` to plot the reward against.
        label: The text under the horizontal axis.
        path: A PNG file.
    """
    columns = min(len(tasks), _MAX_COLUMNS)
    rows = math.ceil(len(tasks) / _MAX_COLUMNS)
    figure = Figure(figsize=(4.5 * columns, 3.5 * rows), layout="constrained")
    for index, (task, curves) in enumerate(tasks.items()):
        plot = figure.add_subplot(rows, columns, index + 1, title=task, xlabel=label)
        for name, runs in curves.items():
            for seed, run in enumerate(runs):
                colour = _COLOURS.get(name, _OTHERS_COLOUR)
                legend = "" if seed else name
                plot.plot(getattr(run, axis), run.reward, color=colour, label=legend, linewidth=1.2)
        plot.set(ylabel="Mean return of the last episodes", xlim=(0, None))
        plot.ticklabel_format(axis="x", scilimits=(-3, 4))
        plot.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, frameon=False)
    figure.savefig(path, dpi=100)


def scaling(rates: Mapping[str, Mapping[int, Sequence[float]]], label: str, path: Path) -> None:
    """Plot the median rate, with the seeds' range around it.

    Args:
        rates: Steps per second by trainer and by the number of players.
        label: The text under the axis of the number of players.
        path: A PNG file.
    """
    figure = Figure(figsize=(4.5, 3.2), layout="constrained")
    plot = figure.add_subplot(xlabel=label, ylabel="Steps per second")
    for name, by_players in rates.items():
        players = list(by_players)
        colour = _COLOURS.get(name, _OTHERS_COLOUR)
        least, middle, most = np.percentile(list(by_players.values()), [0, 50, 100], axis=1)
        plot.plot(players, middle, "o-", color=colour, label=name)
        plot.fill_between(players, least, most, color=colour, alpha=0.2, linewidth=0)
    plot.set_ylim(0)
    plot.legend(frameon=False)
    figure.savefig(path, dpi=100)
