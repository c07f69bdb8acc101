import math

import pytest
import torch

from tests.support.data import (
    DECISION,
    TERMINATED,
    make_fragment,
    make_optimizer,
    make_settings,
    make_spec,
    make_trajectories,
    random_trajectories,
    run_update,
)
from trainer_service.algorithms.cloning import CloningMinibatch

SPEC = make_spec()
EXPERT = make_trajectories(
    make_fragment(
        [DECISION] * 20 + [TERMINATED], obs_0=1, continuous=[[0.5, -1]], discrete=[[2, 0]]
    )
)


def cloning_settings(**settings):
    return make_settings(
        hyperparameters={"learning_rate": 0.02, "batch_size": 10, "buffer_size": 40},
        behavioral_cloning={"demo_path": "any"} | settings,
        max_steps=1000,
    )


def cloning(**settings):
    return make_optimizer(SPEC, cloning_settings(**settings), demonstrations=EXPERT)


def cloning_minibatches(optimizer, progress=0.0):
    minibatches = optimizer.prepare(random_trajectories(), progress).minibatches
    return [each for each in minibatches if isinstance(each, CloningMinibatch)]


def test_the_loss_worked_by_hand():
    optimizer = cloning()
    for name, tensor in optimizer.state().items():
        if name.startswith("policy.heads"):
            tensor.zero_()
    (loss,) = optimizer.update(cloning_minibatches(optimizer)[0]).values()
    # The raw targets are 1.5 and -3, a sample's variance is 1, and the choices are uniform.
    assert loss.item() == pytest.approx((1.5**2 + 3**2) / 2 + 1 + (math.log(3) + math.log(2)) / 2)


def test_unity_gets_the_experts_actions_at_their_full_size():
    optimizer = cloning(num_epoch=150)
    for minibatch in cloning_minibatches(optimizer):
        optimizer.update(minibatch)
    distributions, _ = optimizer.policy([torch.ones(1, 1)], torch.ones(1, 5), None)
    found = [each.for_unity(each.mode())[0].tolist() for each in distributions.values()]
    assert found == [pytest.approx([0.5, -1], abs=0.02), [2, 0]]


@pytest.mark.parametrize(
    ("steps", "progress", "rates"),
    [
        (400, 0.04, {0.01}),
        (400, 0.08, {0.009}),
        (400, 0.34, {0.0025}),
        (400, 0.44, set()),
        (0, 0.99, {0.01}),
        (5, 0.04, {0.01}),
        (5, 0.05, {0.01}),  # Ten steps still wait for their trajectories to end.
        (5, 0.08, set()),
    ],
)
def test_the_rate_falls_with_the_step_at_which_the_buffer_began(steps, progress, rates):
    minibatches = cloning_minibatches(cloning(steps=steps, strength=0.5), progress)
    assert {round(minibatch.data.learning_rate.item(), 6) for minibatch in minibatches} == rates


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({}, [10] * 6),
        ({"batch_size": 5, "num_epoch": 1}, [5] * 4),
        ({"samples_per_update": 10}, [10] * 3),
    ],
)
def test_the_epochs_follow_the_settings(settings, sizes):
    assert [len(each.indices.steps) for each in cloning_minibatches(cloning(**settings))] == sizes


def test_ppo_still_trains_the_policy_that_cloning_shares():
    optimizer = cloning(strength=0)
    before = optimizer.policy.heads["continuous"].log_std.clone()
    run_update(optimizer, random_trajectories())
    assert (optimizer.policy.heads["continuous"].log_std - before).abs().min() > 1e-3


def test_the_samples_of_an_update_may_change_between_updates():
    optimizer = cloning(samples_per_update=10)
    optimizer.update_settings(cloning_settings(samples_per_update=20))
    assert len(cloning_minibatches(optimizer)) == 6
