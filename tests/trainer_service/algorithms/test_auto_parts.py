"""The parts of the algorithms that `--auto` switches on."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from benchmarks.random_steps import random_trajectories
from tests.support.data import (
    DECISION,
    EVERY_SENSOR,
    MEMORY,
    TERMINATED,
    make_fragment,
    make_optimizer,
    make_settings,
    make_spec,
    make_trajectories,
    run_update,
)
from trainer_service.algorithms.optimizer import scheduled
from trainer_service.algorithms.return_scale import PopArt
from trainer_service.config.auto import Recipe
from trainer_service.core.specs import ActionSpec, ObservationSpec
from trainer_service.policy.export.unity import export_onnx
from trainer_service.restore.tensors import initialize_from

SPEC = make_spec(sensors=[5])
TRAINERS = "ppo", "poca", "sac"


def auto_settings(trainer="ppo", spec=SPEC, network=None, reward_signals=None, **hyperparameters):
    if trainer == "sac":
        hyperparameters |= {"buffer_init_steps": 0, "buffer_size": 2000, "steps_per_update": 4}
    written = make_settings(
        auto=True,
        trainer_type=trainer,
        hyperparameters={"batch_size": 32} | hyperparameters,
        reward_signals=reward_signals or {"extrinsic": {}},
        network_settings={"hidden_units": 16} | (network or {}),
    )
    return Recipe(written, spec).settings_at(0)


def learn(settings, reward_scale=1, updates=2, **options):
    optimizer = make_optimizer(SPEC, settings, **options)
    statistics = []
    for seed in range(updates):
        steps = random_trajectories(SPEC, settings, 64, seed)
        rows = replace(steps.rows, reward=steps.rows.reward * reward_scale)
        if steps.groups:
            steps.groups.teammate_reward[:] *= reward_scale
        statistics.append(run_update(optimizer, replace(steps, rows=rows)))
    return optimizer, statistics


def weights(optimizer):
    return torch.cat([each.detach().flatten() for each in optimizer.policy.parameters()])


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("scale", [2.0**-12, 2.0**20])
def test_the_size_of_the_rewards_changes_nothing(trainer, scale):
    def difference(settings):
        return (weights(learn(settings)[0]) - weights(learn(settings, scale)[0])).abs().mean()

    assert difference(auto_settings(trainer)) < 1e-6
    assert difference(auto_settings(trainer, normalize_returns=False)) > 1e-4


def test_before_any_reward_the_policy_stays_as_it_began():
    settings = auto_settings(beta=0)
    assert weights(learn(settings, reward_scale=0)[0]).equal(weights(learn(settings, updates=0)[0]))


@torch.no_grad()
def test_new_statistics_of_the_returns_leave_the_critics_estimates_alone():
    generator = torch.Generator().manual_seed(0)
    scale = PopArt()
    head = torch.nn.Linear(3, 1)
    features = torch.randn(5, 3, generator=generator)
    targets = scale(100 + 7 * torch.randn(1000, generator=generator), head)
    assert torch.std_mean(targets) == pytest.approx((1, 0), abs=1e-3)
    head.weight.normal_(generator=generator)
    before = head(features) * scale.std + scale.mean
    scale(-50 * torch.rand(1000, generator=generator), head)
    assert scale.mean < 50
    torch.testing.assert_close(head(features) * scale.std + scale.mean, before)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_captured_step_learns_the_same(trainer, caplog):
    found, expected = (learn(auto_settings(trainer), captures=each)[0] for each in (True, False))
    torch.testing.assert_close(dict(found.state()), dict(expected.state()), rtol=0, atol=0)
    assert caplog.text == ""


def test_the_batch_size_may_change_between_updates():
    optimizer, (first,) = learn(auto_settings(), updates=1)
    optimizer.update_settings(larger := auto_settings(batch_size=64))
    assert 2 * len(run_update(optimizer, random_trajectories(SPEC, larger, 64))) == len(first)


@pytest.mark.parametrize("engine", ["sentis", "barracuda"])
def test_every_sensor_and_memory_train_and_export(engine):
    spec = make_spec(sensors=EVERY_SENSOR)
    settings = auto_settings(spec=spec, network={"memory": MEMORY})
    optimizer = make_optimizer(spec, settings)
    statistics = run_update(optimizer, random_trajectories(spec, settings, 32))
    assert torch.tensor([list(each.values()) for each in statistics]).isfinite().all()
    assert b"ReduceMean" in export_onnx(optimizer.policy, engine)  # which checks the contract


@pytest.mark.parametrize("engine", ["sentis", "barracuda"])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_images_of_every_size_train_and_export_together(trainer, engine):
    shapes = (2, 3, 3), (1, 7, 30), (4, 8, 8), (6, 19, 9), (3, 20, 20)
    spec = make_spec(sensors=[ObservationSpec(str(shape), shape) for shape in shapes])
    settings = auto_settings(trainer, spec, reward_signals={"extrinsic": {}, "curiosity": {}})
    optimizer = make_optimizer(spec, settings)
    statistics = run_update(optimizer, random_trajectories(spec, settings, 32))
    assert all(math.isfinite(value) for each in statistics for value in each.values())
    graph = onnx.load_from_string(export_onnx(optimizer.policy, engine)).graph
    assert [node.op_type for node in graph.node].count("Conv") == 6


@pytest.mark.parametrize("trainer", TRAINERS)
def test_nothing_that_is_learned_needs_float64_which_apples_gpus_lack(trainer):
    optimizer, _ = learn(auto_settings(trainer), reward_scale=1e13)
    state = optimizer.state().values()
    assert all(each.dtype != torch.float64 and each.isfinite().all() for each in state)


def test_the_schedule_ignores_max_steps_until_its_cooldown():
    def at(step, max_steps):
        return scheduled("inverse_sqrt", 1.0, 0.0, step / max_steps, max_steps)

    assert [at(300_000, 400_000), at(300_000, 10**9)] == pytest.approx([0.5, 0.5])
    assert at(300_000, 333_333) == pytest.approx(0.25, abs=1e-3)
    assert (at(0, 1000), at(1000, 1000), at(2000, 1000)) == (1, 0, 0)


def noise_after_a_cost_of_noise(start=1.0, updates=12, **hyperparameters):
    """Return the deviation of a raw action whose square is the whole cost."""
    spec = make_spec(ActionSpec(1, ()), [5])
    settings = auto_settings(spec=spec, beta=0, lambd=0, num_epoch=8, **hyperparameters)
    optimizer = make_optimizer(spec, settings, captures=True)
    log_std = optimizer.policy.heads["continuous"].log_std
    log_std.data.fill_(math.log(start))
    generator = torch.Generator().manual_seed(0)
    for version in range(updates):
        noise = {"continuous": torch.randn(512, 1, generator=generator)}
        with torch.no_grad():
            acted = optimizer.policy.act([torch.zeros(512, 5)], None, torch.zeros(512, 0), noise)
        raw = acted.raw["continuous"].numpy()
        rows = make_fragment(
            [DECISION, TERMINATED] * 256,
            spec,
            obs_0=0,
            continuous=raw,
            log_probs=acted.log_probs.numpy(),
            reward=-(np.roll(raw[:, 0], 1) ** 2),
            policy_version=version,
        )
        run_update(optimizer, make_trajectories(rows))
    return log_std.exp().item()


def test_noise_falls_faster_under_a_floor_but_not_below_it_and_is_never_raised_to_it():
    assert noise_after_a_cost_of_noise(noise_floor=0.01) < noise_after_a_cost_of_noise(
        noise_floor=0
    )
    assert noise_after_a_cost_of_noise(noise_floor=0.3) == pytest.approx(0.9, abs=0.01)
    assert noise_after_a_cost_of_noise(0.1, updates=1, noise_floor=0.3) < 0.15


def test_adams_moments_carry_over_to_soap_but_not_back():
    def carried(source, target):
        saved = learn(auto_settings(optimizer=source))[0].state()
        state = make_optimizer(SPEC, auto_settings(optimizer=target)).state()
        assert (
            initialize_from(Path(), {n: t.detach().numpy() for n, t in saved.items()}, state) == []
        )
        return state["adam.step"].item() > 0

    assert [carried("adam", "soap"), carried("soap", "soap")] == [True, True]
    assert not carried("soap", "adam")


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_chosen_gamma_reaches_the_running_optimizer(trainer):
    optimizer = make_optimizer(SPEC, auto_settings(trainer))
    optimizer.update_settings(auto_settings(trainer, reward_signals={"extrinsic": {"gamma": 0.5}}))
    assert optimizer.signals["extrinsic"].gamma == 0.5
