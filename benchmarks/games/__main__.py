"""Train public tasks with `--auto`, and print the steps and seconds that each needs.

Each finished run is kept in the output folder and is not repeated, so the work may be interrupted,
or shared among several commands.
"""

import math
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

import click
import numpy as np

from benchmarks import plots
from benchmarks.games.aggregate import describe_suite
from benchmarks.games.environments import FRAME_VARIABLE
from benchmarks.games.tasks import TASKS, Task
from benchmarks.race import Curve, race

_PUBLISHED_STEPS = 100_000
_SCORE_POINTS = 100
_COLUMNS = (
    "Task",
    "Variant",
    "Target",
    "Steps to it",
    "Seconds",
    "Return at 100,000 steps",
    "Published, at 100,000 steps",
)


def _run(name: str, command: Sequence[str], seed: int) -> Curve:
    task = TASKS[name]
    flags = ["--auto", "--num-workers=0", f"--seed={seed}", f"--num-areas={task.copies}"]
    flags.append(f"--set=default_settings.max_steps={task.steps}")
    if task.kind == "memory":
        flags.append("--set=default_settings.network_settings.memory={}")
    env = f"gym:benchmarks.games.environments:Games/{name}-v0"
    return race(
        [*command, *flags], env, seconds=math.inf, target=task.target, episodes=task.episodes
    )


def _score(task: Task, curve: Curve) -> float:
    """Average the share of the target's gain over a run, which is 1 once the target is reached."""
    steps = np.linspace(0, task.steps, _SCORE_POINTS)
    returns = np.interp(steps, curve.steps, np.nan_to_num(curve.reward, nan=task.floor))
    _, reached = curve.reaching(task.target)
    shares = (returns - task.floor) / (task.target - task.floor)
    return float(np.where(steps >= reached, 1.0, shares.clip(0, 1)).mean())


def _describe_median(values: Sequence[float]) -> str:
    def describe(value: float) -> str:
        return f"{value:,.0f}" if math.isfinite(value) else "never"

    spread = f" ({describe(min(values))} to {describe(max(values))})" if len(values) > 1 else ""
    return describe(median(values)) + spread


def _cells(task: Task, runs: Sequence[Curve]) -> list[str]:
    seconds, steps = zip(*(run.reaching(task.target) for run in runs), strict=True)
    returns = [
        np.interp(_PUBLISHED_STEPS, run.steps, run.reward, right=math.inf) for run in runs
    ]  # A run ends at its target.
    at_published = (
        f"{median(returns):,.4g}" if math.isfinite(median(returns)) else "the run had ended"
    )
    figures = _describe_median(steps), _describe_median(seconds), at_published
    return [f"{task.target:,g}", *figures, task.published]


def _print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _print_scores(curves: Mapping[str, Mapping[str, Sequence[Curve]]], variant: str) -> None:
    for label, is_held_out in (("tuning", False), ("held-out", True)):
        names = [name for name in curves if TASKS[name].is_held_out == is_held_out]
        scores = [[_score(TASKS[name], run) for run in curves[name][variant]] for name in names]
        if scores:
            mean = describe_suite(np.array(scores))
            print(f"\n{variant}, {len(names)} {label} task(s): interquartile mean score {mean}")


@click.command(help=__doc__)
@click.option("--task", "tasks", type=click.Choice(list(TASKS)), multiple=True)
@click.option("--held-out", is_flag=True, help="Add the tasks that no recipe was chosen on.")
@click.option("--seed", "seeds", type=int, multiple=True, default=(1, 2, 3))
@click.option("--frame-ms", type=float, default=0.0, help="Wait this long at each step.")
@click.option(
    "--variant",
    "variants",
    type=(str, str),
    multiple=True,
    metavar="NAME COMMAND",
    help="Also run this, such as: old 'old-venv/bin/corral train'.",
)
@click.option("--output", type=click.Path(path_type=Path), default="results/games")
def _main(
    tasks: Sequence[str],
    held_out: bool,
    seeds: Sequence[int],
    frame_ms: float,
    variants: Sequence[tuple[str, str]],
    output: Path,
) -> None:
    output.mkdir(parents=True, exist_ok=True)
    if frame_ms:
        os.environ[FRAME_VARIABLE] = str(frame_ms)
    commands = {"--auto": [sys.executable, "-m", "corral", "train"]}
    commands |= {name: shlex.split(command) for name, command in variants}
    names = tasks or [name for name, task in TASKS.items() if held_out or not task.is_held_out]
    curves: dict[str, dict[str, list[Curve]]] = {name: {} for name in names}
    _print_row(_COLUMNS)
    _print_row(["---"] * len(_COLUMNS))
    for name in names:
        for variant, command in commands.items():
            stem = f"{name}.{variant.lstrip('-')}.{frame_ms:g}ms"
            paths = {seed: output / f"{stem}.{seed}.npy" for seed in seeds}
            for seed, path in paths.items():
                if not path.exists():
                    np.save(path, _run(name, command, seed))
            curves[name][variant] = [Curve(*np.load(path)) for path in paths.values()]
            _print_row([name, variant, *_cells(TASKS[name], curves[name][variant])])
    for variant in commands:
        _print_scores(curves, variant)
    plots.learning(curves, "steps", "Steps", output / "games.png")


if __name__ == "__main__":
    _main()
