"""A Unity build with any behaviours and sensor names that plays the task of `lamp`."""

import argparse
import sys
import time

import numpy as np

from tests.support.processes import make_build
from trainer_service.core.fragment import RowKind
from trainer_service.core.protocol import Brain
from trainer_service.core.simulation import AgentSteps, Tick
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from workers.scenes.unity_client import play

QUICK = """
default_settings:
  max_steps: 2000
  summary_freq: 500
  hyperparameters: {batch_size: 64, buffer_size: 256, learning_rate: 0.01}
  network_settings: {hidden_units: 8}
"""


def lamps(folder, *behaviors, sensors=("Eye",), agents=16):
    """Return the flags that train these behaviours without Ray."""
    words = ["--behaviors", *behaviors, "--sensors", *sensors, "--agents", agents]
    name = f"Game{len(list(folder.glob('Game*')))}"
    build = make_build(folder, [sys.executable, "-m", __name__, *words], name)
    return "--env", build, "--num-workers", 0


class Lamps:
    def __init__(self, options, seed):
        sensors = tuple(ObservationSpec(name, (3,)) for name in options.sensors)
        self.specs = [
            BehaviorSpec(name, sensors, ActionSpec(0, (3,))) for name in options.behaviors
        ]
        self.rng = np.random.default_rng(seed)
        self.agents = options.agents
        self.lit = np.zeros(self.agents, int)

    def step(self, reply):
        time.sleep(0.005)  # An endless run must leave the cores to the commands beside it.
        endings = {}
        for spec in self.specs:
            chosen = reply.actions.get(Brain(spec.name))
            if chosen and not reply.reset:
                is_right = chosen.discrete[:, 0] == self.lit
                endings[Brain(spec.name)] = self.entries(spec, RowKind.TERMINATED, is_right)
        self.lit = self.rng.integers(3, size=self.agents)
        decisions = {
            Brain(spec.name): self.entries(spec, RowKind.DECISION, 0) for spec in self.specs
        }
        return Tick(endings, decisions)

    def entries(self, spec, kind, reward):
        seen = np.eye(3, dtype=np.float32)[self.lit]
        return AgentSteps(
            spec,
            agent=np.arange(self.agents),
            kind=np.full(self.agents, kind, int),
            observations=(seen,) * len(spec.observations),
            action_mask=np.ones((self.agents, 3), bool),
            reward=np.full(self.agents, reward, float),
            group_reward=np.zeros(self.agents),
            group=np.zeros(self.agents, int),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--mlagents-port", type=int)
    parser.add_argument("--behaviors", nargs="+")
    parser.add_argument("--sensors", nargs="+")
    parser.add_argument("--agents", type=int)
    arguments = parser.parse_known_args()[0]
    play(lambda seed, _areas: Lamps(arguments, seed), arguments.mlagents_port)
