"""A built-in scene as a Unity build with a witness."""

import argparse
import time

import numpy as np
from typing_extensions import override

from benchmarks.witness import Witness
from trainer_service.core.simulation import Reply, SyncEnvironment, Tick
from workers.scenes.catalog import find_scene
from workers.scenes.simulation import Simulation
from workers.scenes.unity_client import play


class _WitnessedScene(SyncEnvironment):
    def __init__(self, options: argparse.Namespace, seed: int) -> None:
        scene = find_scene(options.scene)
        self._simulation = Simulation(scene, seed)
        self._frame_s = options.frame_ms / 1000
        self._witness = Witness()
        self._running = np.zeros(scene.agents_per_area)

    @override
    def step(self, reply: Reply) -> Tick:
        for actions in reply.actions.values():
            self._witness.count(len(actions.continuous))
        if self._frame_s:
            time.sleep(self._frame_s)
        tick = self._simulation.step(reply)
        for entries in tick.endings.values():
            self._witness.returns.extend((self._running[entries.agent] + entries.reward).tolist())
            self._running[entries.agent] = 0
        for entries in tick.decisions.values():
            self._running[entries.agent] += entries.reward
        return tick


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--mlagents-port", type=int, required=True)
    parser.add_argument("--scene", required=True)
    parser.add_argument("--frame-ms", type=float, default=0.0, help="sleep, like a heavy scene")
    options = parser.parse_known_args()[0]
    play(lambda seed, _areas: _WitnessedScene(options, seed), options.mlagents_port)


if __name__ == "__main__":
    _main()
