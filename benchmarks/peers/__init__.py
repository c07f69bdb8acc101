"""Other libraries' PPO on a Gymnasium task. Each runs in an environment of its own."""

import argparse
import json
from typing import NamedTuple


class Task(NamedTuple):
    """What every trainer of a race is given, under the names of corral's configuration."""

    env: str  # MODULE:ID
    seed: int
    processes: int  # that step the copies. With 0, the learner's process does.
    copies: int
    max_steps: int
    buffer_size: int
    batch_size: int
    num_epoch: int
    learning_rate: float
    beta: float
    epsilon: float
    lambd: float
    gamma: float
    strength: float
    layers: list[int]


def read_task() -> Task:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("settings", type=json.loads)
    parser.add_argument("--env", required=True, help="gym:MODULE:ID")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--processes", type=int, default=0)
    options = parser.parse_args()
    env = options.env.removeprefix("gym:")
    return Task(env, options.seed, options.processes, **options.settings)
