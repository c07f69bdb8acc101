"""`make bench`: corral against other trainers, as a table and plots.

The trainers take turns for each seed, so that a slow spell of the machine hits all of them.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median

import click

from benchmarks import plots
from benchmarks.peers import Task
from benchmarks.race import Curve, race
from trainer_service.config.loading import load_configuration
from workers.envs.gym.launching import find_gym_config
from workers.scenes.catalog import SCENES, find_config

_Commands = Mapping[str, Sequence[str | Path]]
_Curves = Mapping[str, Sequence[Curve]]

_SCENE = "ball"
_CARTPOLE_TARGET = 475.0
_CARTPOLE = "gym:benchmarks.gym_tasks:Witnessed/CartPole-v1"
_PLAYERS = (1, 4, 8)
_FRAME_MS = 20
_IDLE = "doing nothing"
_RATE_S = 6.0
_LEARNING_S = 300.0
# By name: the module in `benchmarks.peers`, and the numbers of sampling processes worth trying.
_PEERS = {
    "Stable-Baselines3": ("sb3", [0]),
    "Sample Factory": ("sample_factory", [0, 1, 2]),
    "RLlib": ("rllib", [0, 1, 2]),
}


def _module(name: str, *arguments: str | Path) -> list[str | Path]:
    return [sys.executable, "-m", name, *arguments]


def _race_all(
    commands: _Commands, env: str | Sequence[str], seeds: int, target: float, *flags: str
) -> _Curves:
    curves = defaultdict(list)
    for seed in range(1, seeds + 1):
        for name, command in commands.items():
            seconds = _RATE_S if name == _IDLE or target == float("inf") else _LEARNING_S
            line = [*command, "--seed", str(seed), *flags]
            curve = race(line, env, seconds=seconds, target=target)
            curves[name].append(curve)
            print(f"{name}, seed {seed} {' '.join(flags)}: {curve.steps_per_s:,.0f} steps/s")
    return curves


def _peer_settings(config: Path) -> str:
    settings = load_configuration(config).settings
    (behavior,) = settings.behaviors.values()
    network = behavior.network_settings
    extrinsic = behavior.reward_signals.enabled["extrinsic"]
    written = behavior.hyperparameters.model_dump() | extrinsic.model_dump() | dict(behavior)
    written |= {
        "copies": settings.env_settings.num_areas,
        "layers": [network.hidden_units] * network.num_layers,
    }
    return json.dumps({key: written[key] for key in Task._fields if key in written})


def _fastest_peers(config: Path, environments: Path) -> _Commands:
    """Give each peer the number of processes with which it is fastest on this machine."""
    fastest = {}
    settings = _peer_settings(config)
    for name, (module, counts) in _PEERS.items():
        python = str(environments.absolute() / module / "bin/python")
        command = [python, "-m", f"benchmarks.peers.run_{module}", settings, "--processes"]
        trials: _Commands = {f"{name}, {n} more processes": [*command, str(n)] for n in counts}
        curves = _race_all(trials, _CARTPOLE, seeds=1, target=float("inf"))
        fastest[name] = trials[max(curves, key=lambda trial: curves[trial][0].steps_per_s)]
    return fastest


def spread(values: Iterable[float], form: str = ",.0f") -> str:
    """Format the median and the range."""
    found = sorted(values)
    least, middle, most = (
        "never" if value == float("inf") else format(value, form)
        for value in (found[0], median(found), found[-1])
    )
    return middle if least == most else f"{middle} ({least} to {most})"


def _learning_table(task: str, curves: _Curves, target: float) -> list[str]:
    lines = [
        f"| {task} | Steps/s | First action, s | Seconds to {target:g} | Steps to {target:g} |",
        "|---|---|---|---|---|",
    ]
    for name, runs in curves.items():
        seconds, steps = zip(*(run.reaching(target) for run in runs), strict=True)
        cells = (
            spread(run.steps_per_s for run in runs),
            spread((run.seconds[0] for run in runs), ".1f"),
            spread(seconds, ".1f"),
            spread(steps),
        )
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return [*lines, ""]


def _scaling_table(rates: Mapping[str, Mapping[int, Sequence[float]]]) -> list[str]:
    header = f"| Players at {_FRAME_MS} ms a frame | {' | '.join(map(str, _PLAYERS))} |"
    rows = (f"| {name} | {' | '.join(map(spread, by.values()))} |" for name, by in rates.items())
    return [header, "|---" * (len(_PLAYERS) + 1) + "|", *rows, ""]


@click.command(help=__doc__)
@click.option("--mlagents-learn", "peer", type=click.Path(exists=True, path_type=Path))
@click.option("--environments", type=click.Path(path_type=Path), default=".venv-peers")
@click.option("--seeds", default=3)
@click.option("--output", type=click.Path(path_type=Path), default="results/bench")
def _main(peer: Path | None, environments: Path, seeds: int, output: Path) -> None:
    output.mkdir(parents=True, exist_ok=True)
    config = find_config(_SCENE)
    target = SCENES[_SCENE].target
    trainers = {"corral": _module("corral", "train", config)}
    if peer is not None:
        trainers["mlagents-learn"] = [peer.absolute(), config]
    trainers[_IDLE] = _module("benchmarks.idle_trainer")
    unity = _race_all(trainers, ["--scene", _SCENE], seeds, target)

    gym_config = find_gym_config("gym:CartPole-v1")
    assert gym_config is not None
    gym_trainers = {
        "corral": _module("corral", "train", gym_config),
        **_fastest_peers(gym_config, environments),
    }
    gym = _race_all(gym_trainers, _CARTPOLE, seeds, _CARTPOLE_TARGET)

    rates: defaultdict[str, dict[int, list[float]]] = defaultdict(dict)
    heavy = ["--scene", _SCENE, "--frame-ms", str(_FRAME_MS)]
    for players in _PLAYERS:
        curves = _race_all(trainers, heavy, seeds, float("inf"), "--num-envs", str(players))
        for name, runs in curves.items():
            rates[name][players] = [run.steps_per_s for run in runs]

    table = [
        *_learning_table("`ball` over Unity's protocol", unity, target),
        *_learning_table("`CartPole-v1`", gym, _CARTPOLE_TARGET),
        *_scaling_table(rates),
    ]
    (output / "table.md").write_text("\n".join(table))
    learners = {name: runs for name, runs in unity.items() if name != _IDLE}
    tasks = {"ball, over Unity's protocol": learners, "CartPole-v1": gym}
    plots.learning(tasks, "seconds", "Seconds from launch", output / "reward-by-time.png")
    plots.learning(tasks, "steps", "Steps", output / "reward-by-steps.png")
    plots.scaling(rates, f"Players at {_FRAME_MS} ms a frame", output / "rate-by-players.png")
    print("", *table, f"The table and the plots are in {output}.", sep="\n")


if __name__ == "__main__":
    _main()
