"""Games between two teams, for self-play. Run as a module, it is a build."""

import argparse

import numpy as np

from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from workers.rollout.unity_model import UnityModel
from workers.scenes import unity_client
from workers.scenes.fencing import Fencing
from workers.scenes.scene import Scene
from workers.scenes.simulation import Simulation

# What a row's hand wins from a column's. The best play is half paper, and the rest evenly.
WINNINGS = np.array([[0, -1, 2], [1, 0, -1], [-2, 1, 0]], float)


class Hands(Scene):
    """Rock, paper, scissors, where rock's win pays double."""

    spec = BehaviorSpec("Bot", (ObservationSpec("Nothing", (1,)),), ActionSpec(0, (3,)))
    agents_per_area = 32
    max_episode_steps = 9
    teams = 2
    target = 1200

    def restart(self, agents):
        pass

    def observe(self):
        return (np.ones((self.agents, 1)),)

    def advance(self, actions):
        hands = actions.discrete[:, 0]
        return WINNINGS[hands, hands[np.arange(self.agents) ^ 1]], np.ones(self.agents, bool)


def exploitability(path):
    """What the best reply to a model of `Hands` wins in a game."""
    model = UnityModel(path, None, seed=0)
    rows = 40_000
    actions, _ = model.act(
        [np.ones((rows, 1), "f")], np.ones((rows, 3), bool), np.zeros((rows, 0), "f")
    )
    return max(WINNINGS @ np.bincount(actions.discrete[:, 0], minlength=3) / rows)


class Bouts(Fencing):
    """Fencing in which the pairs' games have different lengths, and so do not keep time."""

    max_episode_steps = 99

    def advance(self, actions):
        super().advance(actions)
        lead = self._hits - self._hits[np.arange(self.agents) ^ 1]
        is_over = self._exchanges == 3 + np.arange(self.agents) // 2
        return np.sign(lead) * is_over.astype(float), is_over


class Doubles(Simulation):
    """Each two bouts make a game between two groups. A group's members end at different times."""

    def __init__(self, seed):
        super().__init__(Bouts, seed)
        self._groups = self._agents // 4 * 2 + self._agents % 2 + 1

    def _agents_of_ended_groups(self):
        is_playing = self._scene.is_present.reshape(-1, 4).any(axis=1)
        return self._agents.reshape(-1, 4)[~is_playing].ravel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("scene", choices=["hands", "doubles"])
    parser.add_argument("--mlagents-port", type=int)
    options = parser.parse_known_args()[0]
    build = {"hands": lambda seed: Simulation(Hands, seed), "doubles": Doubles}[options.scene]
    unity_client.play(lambda seed, _areas: build(seed), options.mlagents_port)
