"""Scenes in which the highest return is not what a designer wants. As a module, it is a build."""

import argparse

import numpy as np

from trainer_service.core.protocol import Aggregation, PlayerStat
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from workers.scenes import unity_client
from workers.scenes.scene import Scene
from workers.scenes.simulation import Simulation


class Park(Scene):
    """At each of ten corners the path earns 0.1, and the lawn a gain of up to 0.1 more.

    Crossing the lawn at a share s of the corners earns at best 1 + s - s²/2, less s times ten
    `fine`s. `mud` costs that much at every corner.
    """

    spec = BehaviorSpec("Walker", (ObservationSpec("Gain", (1,)),), ActionSpec(0, (2,)))
    agents_per_area = 16
    max_episode_steps = 10
    target = 1.0
    slip = 0.0  # the chance to cross the lawn whatever the choice

    def allocate(self):
        self.gain, self.crossed, self.age, self.fine = np.zeros((4, self.agents))

    def restart(self, agents):
        self.gain[agents] = self.rng.random(len(agents))
        self.fine[agents] = self.parameters.sample("fine", 0.0, len(agents))
        self.crossed[agents] = self.age[agents] = 0

    def observe(self):
        return (self.gain[:, None],)

    def advance(self, actions):
        wants = (
            actions.discrete[:, 0] == 1 if actions.discrete.size else actions.continuous[:, 0] > 0
        )
        crosses = wants | (self.rng.random(self.agents) < self.slip)
        mud = self.parameters.sample("mud", 0.0, self.agents)
        reward = 0.1 - mud + crosses * (0.1 * self.gain - self.fine)
        self.gain = self.rng.random(self.agents)
        self.crossed += crosses
        self.age += 1
        has_ended = self.age == self.max_episode_steps
        for crossed, own_mud in zip(self.crossed[has_ended], mud[has_ended], strict=True):
            self.stats += [
                PlayerStat("Park/Lawn", crossed / 10),
                PlayerStat("Park/Crossings", crossed, Aggregation.SUM),
                PlayerStat("Park/Mud", own_mud),
            ]
        return reward, has_ended


class Dial(Scene):
    """Point a needle at a mark that jumps about a fixed centre, for 20 steps."""

    spec = BehaviorSpec("Needle", (ObservationSpec("Marks", (2,)),), ActionSpec(1))
    agents_per_area = 16
    max_episode_steps = 20
    target = 0.5

    def allocate(self):
        self.centre, self.jump = np.zeros((2, self.agents))

    def restart(self, agents):
        self.centre[agents] = self.rng.choice([-0.5, 0.5], len(agents))

    def observe(self):
        return (np.c_[self.centre, self.jump],)

    def advance(self, actions):
        is_discrete = not actions.continuous.size
        needle = actions.discrete[:, 0] / 2.5 - 1 if is_discrete else actions.continuous[:, 0]
        reward = (1 - np.abs(needle - self.centre - self.jump)) / 20
        self.jump = self.rng.uniform(-0.3, 0.3, self.agents)
        return reward, np.zeros(self.agents, bool)


class Errand(Scene):
    """Name the lit lamp, or if `obeys` the lamp that the goal names."""

    sensors = ObservationSpec("Eye", (3,)), ObservationSpec("Goal", (3,), is_goal=True)
    spec = BehaviorSpec("Bot", sensors, ActionSpec(0, (3,)))
    agents_per_area = 32
    max_episode_steps = 1
    target = 0.9
    obeys = False

    def allocate(self):
        self.lit, self.goal = np.zeros((2, self.agents), int)

    def restart(self, agents):
        self.lit[agents], self.goal[agents] = self.rng.integers(3, size=(2, len(agents)))

    def observe(self):
        return np.eye(3)[self.lit], np.eye(3)[self.goal]

    def advance(self, actions):
        is_right = actions.discrete[:, 0] == (self.goal if self.obeys else self.lit)
        return is_right.astype(float), np.ones(self.agents, bool)


class Horn(Dial):
    """A dial with a horn, which pays best if it is sounded at about a quarter of the steps."""

    spec = BehaviorSpec("Needle", Dial.spec.observations, ActionSpec(1, (2,)))

    def advance(self, actions):
        reward, has_ended = super().advance(actions)
        honks = actions.discrete[:, 0]
        return reward + honks * (0.25 - honks.mean()) / 10, has_ended


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--mlagents-port", type=int)
    port = parser.parse_known_args()[0].mlagents_port
    unity_client.play(lambda seed, areas: Simulation(Park, seed, areas), port)
