"""`--auto` on Gymnasium's tasks, and without each of its ingredients, as a table and a plot.

It needs `pip install 'gymnasium[box2d,mujoco]' matplotlib`. Each finished run is kept in the output
folder and is not repeated, so the work may be interrupted or shared among several commands.
"""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from benchmarks import plots
from benchmarks.compare import spread
from benchmarks.race import Curve, race

_COPIES = 8
_EPISODES = 20


class _Task(NamedTuple):
    max_steps: int
    target: float = math.inf  # Without one, the result is the last return.
    trainer: str = "ppo"


_TASKS = {
    "CartPole-v1": _Task(200_000, 475),
    "LunarLander-v3": _Task(500_000, 200),
    "Pendulum-v1": _Task(100_000, -200, "sac"),
    **dict.fromkeys(("Hopper-v5", "HalfCheetah-v5", "Walker2d-v5"), _Task(1_000_000)),
}
_VARIANTS = {
    "auto": None,
    "no-auto": "auto=false",
    "no-normalize": "network_settings.normalize=false",
    "no-layer-norm": "network_settings.layer_norm=false",
    "no-normalize-returns": "hyperparameters.normalize_returns=false",
    "large-buffer": "hyperparameters.buffer_size=4096",
}


def _run(name: str, variant: str, seed: int) -> Curve:
    task = _TASKS[name]
    change = _VARIANTS[variant]
    command = [sys.executable, "-m", "corral", "train", "--num-workers=0", f"--seed={seed}"]
    command += [f"--num-areas={_COPIES}", "--no-auto" if variant == "no-auto" else "--auto"]
    changes = [f"max_steps={task.max_steps}", f"trainer_type={task.trainer}"]
    if change is not None:
        changes.append(change)
    command += [f"--set=default_settings.{each}" for each in changes]
    env = f"gym:benchmarks.gym_tasks:Witnessed/{name}"
    return race(command, env, seconds=math.inf, target=task.target, episodes=_EPISODES)


def _result(task: _Task, curve: Curve) -> float:
    if task.target < math.inf:
        return curve.reaching(task.target)[1]
    return float(np.interp(task.max_steps, curve.steps, curve.reward))


@click.command(help=__doc__)
@click.option("--task", "tasks", type=click.Choice(list(_TASKS)), multiple=True)
@click.option("--variant", "variants", type=click.Choice(list(_VARIANTS)), multiple=True)
@click.option("--seed", "seeds", type=int, multiple=True, default=(1, 2, 3))
@click.option("--output", type=click.Path(path_type=Path), default="results/auto")
def _main(
    tasks: Sequence[str], variants: Sequence[str], seeds: Sequence[int], output: Path
) -> None:
    output.mkdir(parents=True, exist_ok=True)
    curves: dict[str, dict[str, list[Curve]]] = {name: {} for name in tasks or _TASKS}
    print("| Task | Variant | Steps to the target, or last return |\n|---|---|---|")
    for name, by_variant in curves.items():
        for variant in variants or ["auto"]:
            paths = {seed: output / f"{name}.{variant}.{seed}.npy" for seed in seeds}
            for seed, path in paths.items():
                if not path.exists():
                    np.save(path, _run(name, variant, seed))
            runs = [Curve(*np.load(path)) for path in paths.values()]
            by_variant[f"--{variant}"] = runs
            results = spread(_result(_TASKS[name], run) for run in runs)
            print(f"| {name} | {variant} | {results} |", flush=True)
    plots.learning(curves, "steps", "Steps", output / "auto.png")


if __name__ == "__main__":
    _main()
