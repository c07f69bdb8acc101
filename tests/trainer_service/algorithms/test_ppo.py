import math

import pytest
import torch

from tests.support.data import (
    DECISION,
    TERMINATED,
    TRUNCATED,
    make_fragment,
    make_optimizer,
    make_settings,
    make_spec,
    make_trajectories,
    random_trajectories,
    steps_of,
    target_of,
)
from trainer_service.core.specs import ActionSpec

COIN = make_spec(ActionSpec(0, (2,)))


def coin_ppo(strength=1.0, **hyperparameters):
    """A PPO whose policy is a fair coin, and whose critic always estimates 10."""
    settings = make_settings(
        hyperparameters={"lambd": 0.5, "num_epoch": 1} | hyperparameters,
        reward_signals={"extrinsic": {"gamma": 0.9, "strength": strength}},
    )
    ppo = make_optimizer(COIN, settings)
    state = ppo.state()
    state["policy.heads.discrete.logits.weight"].zero_()
    state["critic.heads.extrinsic.weight"].zero_()
    state["critic.heads.extrinsic.bias"].fill_(10)
    return ppo


def returns(ppo, fragment, **options):
    (minibatch,) = ppo.prepare(make_trajectories(fragment, **options), 0.0).minibatches
    return target_of(minibatch, "returns")[steps_of(minibatch).decision.argsort(), 0].tolist()


@pytest.mark.parametrize(("ending", "expected"), [(TERMINATED, 2), (TRUNCATED, 2 + 0.9 * 10)])
def test_only_a_truncated_episode_bootstraps_from_its_last_observation(ending, expected):
    fragment = make_fragment([DECISION, ending], COIN, reward=[99, 2])
    assert returns(coin_ppo(), fragment) == pytest.approx([expected])


def test_a_trajectory_is_bootstrapped_at_the_time_horizon():
    fragment = make_fragment([DECISION, DECISION, TERMINATED], COIN, reward=[0, 2, 3])
    assert returns(coin_ppo(), fragment) == pytest.approx([11 + 0.45 * (3 - 10), 3])
    assert returns(coin_ppo(), fragment, time_horizon=1) == pytest.approx([11, 3])


def test_extrinsic_reward_is_own_plus_group_times_strength():
    fragment = make_fragment([DECISION, TERMINATED], COIN, reward=1, group_reward=4)
    assert returns(coin_ppo(strength=0.5), fragment) == pytest.approx([2.5])


def test_losses_worked_by_hand():
    # Two one-step episodes return 12 and 4, so the advantages 2 and -6 standardise to 1 and -1.
    # They were played at probabilities 1/4 and 1, and are now at 1/2: weights 2 and 1/2, which
    # so wide an epsilon does not clip.
    fragment = make_fragment(
        [DECISION, TERMINATED] * 2, COIN, reward=[0, 12, 0, 4], log_probs=[math.log(0.25), 0, 0, 0]
    )
    ppo = coin_ppo(beta=0.1, epsilon=1.5)
    (minibatch,) = ppo.prepare(make_trajectories(fragment), 0.0).minibatches
    statistics = {tag: value.item() for tag, value in ppo.update(minibatch).items()}
    gradient_norm = statistics.pop("Policy/Gradient Norm")
    assert statistics == pytest.approx(
        {
            "Losses/Policy Loss": (2 * 1 + 0.5 * -1) / 2,
            "Losses/Value Loss": (2**2 + 6**2) / 2,
            "Policy/Entropy": math.log(2),
        }
    )
    # Adam's first moment is a tenth of the gradient: of 0.5·(V - return)², and of the policy loss,
    # where both chose heads and d log p / d logit = ±1/2.
    moments = ppo.state()
    squares = sum(t.square().sum() for name, t in moments.items() if "adam.exp_avg." in name)
    assert 0.1 * gradient_norm == pytest.approx(math.sqrt(squares))
    assert moments["adam.exp_avg.critic.heads.extrinsic.bias"].item() == pytest.approx(0.1 * 2)
    logits = moments["adam.exp_avg.policy.heads.discrete.logits.bias"]
    assert logits.tolist() == pytest.approx([0.1 * -0.75 / 2, 0.1 * 0.75 / 2])


def test_beta_rewards_entropy():
    spec = make_spec(ActionSpec(2))
    ppo = make_optimizer(spec, make_settings(hyperparameters={"beta": 0.4, "num_epoch": 1}))
    one_step = make_trajectories(make_fragment([DECISION, TERMINATED], spec))
    ppo.update(*ppo.prepare(one_step, 0.0).minibatches)
    moment = ppo.state()["adam.exp_avg.policy.heads.continuous.log_std"]
    assert moment[0].tolist() == pytest.approx([0.1 * -0.4 / 2] * 2)


@pytest.mark.parametrize(
    ("schedules", "progress", "expected"),
    [
        ({}, 0.5, [1.5e-4, 0.15, 0.002505]),
        ({}, 1.2, [1e-10, 0.1, 1e-5]),
        ({"learning_rate_schedule": "constant"}, 0.5, [3e-4, 0.2, 0.005]),
        ({"epsilon_schedule": "constant"}, 0.5, [1.5e-4, 0.2, 0.002505]),
    ],
)
def test_schedules_fall_to_mlagents_floors(schedules, progress, expected):
    statistics = coin_ppo(**schedules).prepare(random_trajectories(COIN), progress).statistics
    found = [statistics[f"Policy/{name}"] for name in ("Learning Rate", "Epsilon", "Beta")]
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("epochs", "batch_size", "sizes"), [(3, 16, [16] * 6), (1, 16, [16] * 3), (2, 99, [40] * 2)]
)
def test_minibatches_are_whole_and_leave_no_step_out(epochs, batch_size, sizes):
    ppo = coin_ppo(num_epoch=epochs, batch_size=batch_size)
    rows = [steps_of(m).decision for m in ppo.prepare(random_trajectories(COIN), 0.0).minibatches]
    assert list(map(len, rows)) == sizes
    assert set(torch.cat(rows).tolist()) == set(range(40))


def test_the_normalizer_moves_before_the_proximal_policy_is_fixed():
    ppo = make_optimizer(make_spec(), make_settings(network_settings={"normalize": True}))
    minibatch = next(iter(ppo.prepare(random_trajectories(), 0.0).minibatches))
    assert ppo.state()["policy.normalizer.sensors.0.count"] == 1 + 40
    steps = steps_of(minibatch)
    features = ppo.policy.trunk.body(ppo.policy.normalizer(steps.observations))
    now, _ = ppo.policy.evaluate(features, steps.action_mask, steps.actions)
    torch.testing.assert_close(now, target_of(minibatch, "proximal_log_probs"))


@pytest.mark.parametrize("shared", [True, False])
def test_the_value_loss_trains_the_policys_body_only_if_the_critic_shares_it(shared):
    ppo = coin_ppo(shared_critic=shared)
    state = ppo.state()
    state["critic.heads.extrinsic.weight"].fill_(1)
    ppo.update(*ppo.prepare(random_trajectories(COIN), 0.0).minibatches)
    assert ("critic.trunk.body.layers.0.weight" in state) != shared
    assert state["adam.exp_avg.policy.trunk.body.layers.0.weight"].any() == shared
