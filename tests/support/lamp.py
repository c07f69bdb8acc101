"""A Unity build of one easy task, naming which of three lamps is lit, with a choice of sensors.

Every episode is one decision. The best return is 1, and chance is 1/3.
"""

import argparse

import numpy as np

from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from workers.scenes import unity_client
from workers.scenes.scene import Scene
from workers.scenes.simulation import Simulation

SENSORS = {
    "vector": ObservationSpec("Eye", (3,)),
    "table": ObservationSpec("Eye", (3, 2), is_table=True),
    "buffer": ObservationSpec("Eye", (3, 2)),
    "image": ObservationSpec("Eye", (3, 2, 2)),
}


def readings(sensor, lit):
    """What a sensor truly shows for each agent's lit lamp."""
    one_hot = np.eye(3, dtype=np.float32)[lit]
    match sensor:
        case "table":  # Only the order of the rows tells the lamps apart.
            return np.stack([one_hot, 1 - one_hot / 2], axis=2)
        case "buffer":  # One entity, and two empty rows.
            entity = np.array([[1, 0], [0, 1], [1, 1]], np.float32)[lit]
            return np.concatenate([entity[:, None], np.zeros((len(lit), 2, 2), np.float32)], axis=1)
        case "image":
            return np.tile(one_hot[:, :, None, None], (1, 1, 2, 2))
    return one_hot


def make_scene(options):
    class Lamp(Scene):
        spec = BehaviorSpec("Lamp", (SENSORS[options.sensor],), ActionSpec(0, (3,)))
        agents_per_area = 16
        max_episode_steps = 9
        target = 0.9

        def __init__(self, agents, rng, parameters):
            super().__init__(agents, rng, parameters)
            self.lit = np.zeros(agents, int)
            self.has_won = np.zeros(agents, bool)
            self.ticks = 0

        def restart(self, agents):
            self.lit[agents] = self.rng.integers(3, size=len(agents))
            self.has_won[agents] = False

        def observe(self):
            seen = readings(options.sensor, self.lit)
            if options.nan_at_goal:
                seen[self.has_won] = np.nan
            if options.spike and self.ticks == 5:
                seen[0, 1] = options.spike
            if options.planar:  # The client interleaves the channels, which this undoes.
                seen = seen.reshape(-1, 2, 2, 3).transpose(0, 3, 1, 2)
            return (seen,)

        def advance(self, actions):
            self.ticks += 1
            self.has_won = (actions.discrete[:, 0] + options.rewired) % 3 == self.lit
            reward = 1.0 * self.has_won
            if options.reward_spike and self.ticks == 5:
                reward[0] = options.reward_spike
            return reward, np.ones(self.agents, bool)

    return Lamp


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--mlagents-port", type=int)
    parser.add_argument("--package", default=unity_client.PACKAGE_VERSION)
    parser.add_argument("--sensor", choices=SENSORS, default="vector")
    parser.add_argument("--planar", action="store_true", help="send images a channel at a time")
    parser.add_argument("--nan-at-goal", action="store_true")
    parser.add_argument("--rewired", action="store_true", help="as a stale build might be")
    parser.add_argument("--spike", type=float)
    parser.add_argument("--reward-spike", type=float)
    arguments = parser.parse_known_args()[0]
    unity_client.PACKAGE_VERSION = arguments.package
    scene = make_scene(arguments)
    unity_client.play(lambda seed, _areas: Simulation(scene, seed=seed), arguments.mlagents_port)
