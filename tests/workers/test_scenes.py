import numpy as np
import pytest

from tests.support.in_process import train
from trainer_service.config.loading import load_settings
from trainer_service.core.conversation import Sampler
from trainer_service.core.simulation import Actions, Reply
from workers.episodes import EpisodeTally
from workers.scenes.catalog import SCENES, find_config
from workers.scenes.scene import Parameters
from workers.scenes.simulation import Simulation


@pytest.mark.parametrize("scene", SCENES.values(), ids=SCENES)
def test_chance_comes_nowhere_near_the_target(scene):
    simulation, rng, tally = Simulation(scene, seed=0), np.random.default_rng(0), EpisodeTally()
    tick = simulation.step(Reply(reset=True))
    for _ in range(300):
        ((brain, entries),) = tick.decisions.items()
        tally.add_decisions(0, entries, 0)
        continuous = rng.uniform(-1, 1, (len(entries), scene.spec.actions.continuous_size))
        scores = rng.random(entries.action_mask.shape) * entries.action_mask
        discrete = scores.argsort(axis=1)[:, -1:]
        tick = simulation.step(Reply({brain: Actions(continuous, discrete)}))
        for ended in tick.endings.values():
            tally.add_endings(0, ended)
    assert np.mean([episode.reward for episode in tally.drain()]) < scene.target / 10


def test_ferry_is_learned_through_its_curriculum(tmp_path):
    flags = {
        "env_settings": {"env_path": "builtin:ferry", "seed": 1},
        "checkpoint_settings": {"results_dir": tmp_path},
    }
    stats = train(load_settings(find_config("ferry"), flags)).learner.stats()
    assert stats.lessons == {"distance": 1}
    assert stats.behaviors["Ferry"].mean_reward >= SCENES["ferry"].target


@pytest.mark.parametrize(
    ("sampler", "mean", "std"),
    [
        (Sampler("constant", (2,)), 2, 0),
        (Sampler("gaussian", (2, 3)), 2, 3),
        (Sampler("uniform", (0, 6)), 3, 3**0.5),
        (Sampler("multirangeuniform", (0, 3, 10, 11)), 3.75, 3.97),
    ],
)
def test_parameters_are_drawn_as_in_unity(sampler, mean, std):
    parameters = Parameters()
    parameters.update({"a": sampler})
    drawn = parameters.draw("a", default=-1, count=20_000)
    assert (drawn.mean(), drawn.std()) == pytest.approx((mean, std), abs=0.1)
