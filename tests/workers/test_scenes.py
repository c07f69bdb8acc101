import time

import numpy as np
import pytest

from tests.support.in_process import reaches, run_settings, shipped_settings, train
from tests.support.processes import CORRAL, make_build
from trainer_service.core.protocol import Sampler
from trainer_service.core.scoring.score import mean_return
from trainer_service.core.simulation import Actions, Reply
from workers.rollout.episodes import EpisodeTracker
from workers.scenes.catalog import SCENES
from workers.scenes.scene import EnvParameters
from workers.scenes.simulation import Simulation


@pytest.mark.parametrize("name", [name for name, scene in SCENES.items() if scene.teams == 1])
def test_chance_comes_nowhere_near_the_target(name):
    scene = SCENES[name]
    simulation = Simulation(scene, seed=0)
    rng = np.random.default_rng(0)
    tracker = EpisodeTracker()
    tick = simulation.step(Reply(reset=True))
    episodes = []
    for number in range(300):
        ((brain, entries),) = tick.decisions.items()
        tracker.add_decisions(0, entries, 0, number)
        continuous = rng.uniform(-1, 1, (len(entries), scene.spec.actions.continuous_size))
        scores = rng.random(entries.action_mask.shape) * entries.action_mask
        discrete = scores.argsort(axis=1)[:, -1:]
        tick = simulation.step(Reply({brain: Actions(continuous, discrete)}))
        for ended in tick.endings.values():
            episodes += tracker.add_endings(0, ended, number + 1)
    assert mean_return(episodes) < scene.target / 10


@pytest.mark.long
def test_ferry_is_learned_through_its_curriculum(tmp_path):
    stats = train(shipped_settings(tmp_path, "builtin:ferry"), lockstep=False).learner.stats()
    assert stats.lessons == {"distance": 1}
    assert stats.behaviors["Ferry"].mean_reward >= SCENES["ferry"].target


@pytest.mark.long
def test_poca_lowers_the_drawbridge_and_ppo_leaves_it_up(tmp_path):
    def group_reward(trainer):
        overrides = {"trainer_type": trainer}
        settings = shipped_settings(tmp_path / trainer, "builtin:drawbridge", overrides)
        return train(settings).behavior("Drawbridge").mean_group_reward

    assert group_reward("poca") >= SCENES["drawbridge"].target
    assert group_reward("ppo") < 0.3


@pytest.mark.parametrize(
    ("scene", "overrides"),
    [
        ("ball", {"init_entcoef": 0.2, "learning_rate": 1e-3, "tau": 0.02}),
        ("ferry", {"init_entcoef": 0.05, "tau": 0.02}),
        ("signpost", {"batch_size": 256}),
    ],
    ids=["continuous", "hybrid", "discrete with memory"],
)
@pytest.mark.long
def test_sac_solves(tmp_path, scene, overrides):
    shipped = shipped_settings(tmp_path, f"builtin:{scene}")
    (behavior,) = shipped.behaviors.values()
    sac = {"learning_rate": 3e-3, "batch_size": 64, "steps_per_update": 20, "tau": 0.05}
    sections = behavior.model_dump(include={"network_settings", "reward_signals"}) | {
        "trainer_type": "sac",
        "hyperparameters": sac | {"init_entcoef": 0.05} | overrides,
        "max_steps": 200_000,
    }
    env, near = {"env_path": f"builtin:{scene}"}, {"distance": 0.5}  # Only the ferry reads that.
    settings = run_settings(tmp_path, env, sections, environment_parameters=near)
    assert reaches(SCENES[scene].target, settings)


def test_the_sign_shows_only_at_first_and_is_needed_twenty_steps_later_or_more():
    scene = SCENES["signpost"](200, np.random.default_rng(0), EnvParameters())
    scene.restart(np.arange(200))
    way = scene.observe()[0].argmax(axis=1)
    waits = []
    for blank_steps in range(30):
        reward, has_ended = scene.advance(Actions(None, way[:, None]))
        assert not scene.observe()[0].any()
        assert (reward == has_ended).all()
        waits += [blank_steps] * has_ended.sum()
    assert len(waits) == 200
    assert min(waits) == 21


@pytest.mark.parametrize("shared_critic", [False, True])
@pytest.mark.long
def test_signpost_is_solved_with_memory_by_128_agents_on_two_workers(tmp_path, shared_critic):
    overrides = {"hyperparameters": {"shared_critic": shared_critic}}
    settings = shipped_settings(tmp_path, "builtin:signpost", overrides, num_envs=2, num_areas=4)
    assert 2 * 4 * SCENES["signpost"].agents_per_area == 128
    assert reaches(SCENES["signpost"].target, settings, workers=((0,), (1,)), lockstep=False)


@pytest.mark.long
def test_signpost_is_not_solved_without_memory(tmp_path):
    overrides = {"network_settings": {"memory": None}, "max_steps": 60_000}
    assert not reaches(0.5, shipped_settings(tmp_path, "builtin:signpost", overrides))


def test_orchard_is_solved_from_png_pictures_sent_over_unitys_protocol(tmp_path):
    assert [sensor.name for sensor in SCENES["orchard"].spec.observations] == ["camera"]
    build = make_build(tmp_path, [*CORRAL, "play", "orchard"])
    settings = shipped_settings(tmp_path, "builtin:orchard", env_path=str(build))
    assert reaches(SCENES["orchard"].target, settings, lockstep=False)


@pytest.mark.parametrize(
    ("signals", "is_solved"),
    [
        ({}, True),
        ({"curiosity": False, "rnd": {"gamma": 0.9, "strength": 0.1, "learning_rate": 1e-3}}, True),
        ({"curiosity": False}, False),
    ],
    ids=["curiosity", "rnd", "neither"],
)
@pytest.mark.long
def test_cliff_is_climbed_only_with_an_intrinsic_reward(tmp_path, signals, is_solved):
    settings = shipped_settings(tmp_path, "builtin:cliff", {"reward_signals": signals})
    assert reaches(SCENES["cliff"].target if is_solved else 0.01, settings) == is_solved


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
    parameters = EnvParameters()
    parameters.update({"a": sampler})
    samples = parameters.sample("a", default=-1, count=20_000)
    assert (samples.mean(), samples.std()) == pytest.approx((mean, std), abs=0.1)


def test_a_target_frame_rate_slows_a_scene():
    simulation = Simulation(SCENES["ball"], 0, target_frame_rate=50)
    began_s = time.monotonic()
    for _ in range(6):
        simulation.step(Reply(reset=True))
    assert time.monotonic() - began_s >= 0.09
