"""Scenes on which a careless measure of skill goes wrong. Run as a module, it is a build."""

import argparse

import numpy as np

from trainer_service.core.protocol import PlayerStat
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from workers.scenes import unity_client
from workers.scenes.scene import Scene
from workers.scenes.simulation import Simulation


class Lamps(Scene):
    """The base of scenes in which an agent should name which of three lamps is lit."""

    spec = BehaviorSpec("Bot", (ObservationSpec("Eye", (3,)),), ActionSpec(0, (3,)))
    target = 0.9

    def allocate(self):
        self.lit = np.zeros(self.agents, int)
        self.age = np.zeros(self.agents, int)
        self.is_right = np.zeros(self.agents, bool)

    def restart(self, agents):
        self.lit[agents] = self.rng.integers(3, size=len(agents))
        self.age[agents] = 0

    def observe(self):
        return (np.eye(3)[self.lit],)


class Crowd(Lamps):
    """A right first answer wins 1 after 3 steps. A wrong one gets 0 after 40. Chance earns 1/3."""

    agents_per_area = 400
    max_episode_steps = 40

    def advance(self, actions):
        self.is_right = np.where(self.age == 0, actions.discrete[:, 0] == self.lit, self.is_right)
        self.age += 1
        has_won = self.is_right & (self.age == 3)
        has_ended = has_won | (self.age == self.max_episode_steps)
        self.stats += [PlayerStat("Won", float(each)) for each in has_won[has_ended]]
        won = self.parameters.sample("prize", 1.0, self.agents) * has_won
        return won, has_won


class Lap(Lamps):
    """Each of 300 steps earns 1/300 if it is right, so all is learned within the first episode."""

    agents_per_area = 10
    max_episode_steps = 300

    def advance(self, actions):
        reward = (actions.discrete[:, 0] == self.lit) / self.max_episode_steps
        self.lit = self.rng.integers(3, size=self.agents)
        return reward, np.zeros(self.agents, bool)


class Stuck(Lamps):
    """Episodes last one step, but the first agent's never ends."""

    agents_per_area = 8
    max_episode_steps = 10**9

    def advance(self, actions):
        is_free = np.arange(self.agents) > 0
        return 1.0 * (actions.discrete[:, 0] == self.lit) * is_free, is_free


class Darts(Scene):
    """The team that throws nearest to a mark wins.

    `pay` has the winner's and a loser's reward for each step.
    """

    spec = BehaviorSpec("Bot", (ObservationSpec("Mark", (1,)),), ActionSpec(1))
    agents_per_area = 24
    max_episode_steps = 9
    teams = 2
    target = 1300
    pay = ((1, -1),)

    def allocate(self):
        self.mark = np.zeros(self.agents)
        self.age = 0

    def restart(self, agents):
        marks = self.rng.uniform(-0.8, 0.8, self.agents // self.teams)
        self.mark = marks.repeat(self.teams)
        self.age = 0

    def observe(self):
        return (self.mark[:, None],)

    def advance(self, actions):
        if self.age == 0:
            misses = np.abs(actions.continuous[:, 0] - self.mark).reshape(-1, self.teams)
            self.has_won = (misses == misses.min(axis=1, keepdims=True)).ravel()
        reward = np.where(self.has_won, *self.pay[self.age]).astype(float)
        self.age += 1
        return reward, np.full(self.agents, self.age == len(self.pay))


class Pointer(Darts):
    """One throw, which earns 1 less its miss."""

    teams = 1
    prize = 1.0

    def advance(self, actions):
        reward = self.prize * (1 - np.abs(actions.continuous[:, 0] - self.mark))
        return reward, np.ones(self.agents, bool)


class UnpaidPointer(Pointer):
    prize = 0.0


def variant(scene, **changes):
    return type(scene.__name__, (scene,), changes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("scene")
    parser.add_argument("--mlagents-port", type=int)
    options = parser.parse_known_args()[0]
    unity_client.play(
        lambda seed, _areas: Simulation(globals()[options.scene], seed), options.mlagents_port
    )
