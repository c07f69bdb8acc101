import sys

import numpy as np
import pytest

from tests.support.in_process import run_settings, train
from tests.support.processes import make_build
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from workers.scenes.scene import Scene
from workers.scenes.simulation import Simulation
from workers.scenes.unity_client import play

pytestmark = pytest.mark.long

GRPCS_DEFAULT_LIMIT = 4 << 20


class Vast(Scene):
    """Each tick is over gRPC's default limit. The agent must name the sign of what it sees."""

    spec = BehaviorSpec("Vast", (ObservationSpec("", (65_536,)),), ActionSpec(0, (2,)))
    agents_per_area = 16
    max_episode_steps = 4

    def restart(self, agents):
        self.signs = self.rng.integers(2, size=self.agents)

    def observe(self):
        return (np.broadcast_to(0.2 * self.signs[:, None] - 0.1, (self.agents, 65_536)),)

    def advance(self, actions):
        return (actions.discrete[:, 0] == self.signs) / 4, np.zeros(self.agents, bool)


def test_sixteen_agents_of_65536_floats_train_a_policy_of_20_mb(tmp_path):
    assert Vast.agents_per_area * 65_536 * 4 >= GRPCS_DEFAULT_LIMIT
    behavior = {
        "hyperparameters": {"batch_size": 64, "buffer_size": 64, "num_epoch": 2},
        "network_settings": {"hidden_units": 80, "num_layers": 1},
        "reward_signals": {"extrinsic": {"gamma": 0}},
        "max_steps": 2000,
        "target_reward": 0.8,  # Chance earns 0.5.
    }
    build = make_build(tmp_path, [sys.executable, __file__])
    run = train(run_settings(tmp_path, env={"env_path": str(build)}, behavior=behavior))
    assert run.learner.outcome.error is None
    assert run.folder.model("Vast").stat().st_size > 20e6
    assert run.behavior("Vast").reached_target


if __name__ == "__main__":
    port = int(sys.argv[sys.argv.index("--mlagents-port") + 1])
    play(lambda seed, _areas: Simulation(Vast, seed), port)
