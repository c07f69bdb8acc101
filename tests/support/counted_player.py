"""A Unity player that keeps its count of decisions in a file, so that a SIGKILL loses none."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from workers.scenes.ball import Ball
from workers.scenes.simulation import Simulation
from workers.scenes.unity_client import play


class Mayflies(Ball):
    agents_per_area = 100
    max_episode_steps = 2


class Counted:
    def __init__(self, options, seed):
        self.simulation = Simulation(Mayflies if options.mayflies else Ball, seed)
        self.file = os.open(options.counts / f"{os.getpid()}.count", os.O_WRONLY | os.O_CREAT)
        self.decisions = 0
        self.ids = np.arange(Mayflies.agents_per_area, dtype=np.int32)

    def step(self, reply):
        self.decisions += sum(len(actions.continuous) for actions in reply.actions.values())
        os.pwrite(self.file, b"%d" % self.decisions, 0)
        tick = self.simulation.step(reply)
        endings = self.renamed(tick.endings)
        for entries in tick.endings.values():
            self.ids[entries.agent] += len(self.ids)  # No id is ever used twice.
        return replace(tick, endings=endings, decisions=self.renamed(tick.decisions))

    def renamed(self, by_brain):
        return {brain: replace(e, agent=self.ids[e.agent]) for brain, e in by_brain.items()}


def total_decisions(counts):
    return sum(int(path.read_text() or 0) for path in counts.glob("*.count"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--mlagents-port", type=int)
    parser.add_argument("--counts", type=Path)
    parser.add_argument("--mayflies", action="store_true", help="many agents, two steps each")
    options = parser.parse_known_args()[0]
    play(lambda seed, _areas: Counted(options, seed), options.mlagents_port)
