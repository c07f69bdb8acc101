import math

import numpy as np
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
    steps_of,
    target_of,
)
from trainer_service.compute.batch import Batch
from trainer_service.policy.distributions import clip_and_scale

SPEC = make_spec(sensors=(1, 2))


def steps(seen=0.0, then=0.0, count=16, **columns):
    """One-step episodes, in which the second sensor reads `seen` and then `then`."""
    readings = np.tile([seen, then], count)
    fragment = make_fragment([DECISION, TERMINATED] * count, SPEC, obs_1=readings, **columns)
    return make_trajectories(fragment)


def batch(*arguments, **columns):
    return Batch.upload(steps(*arguments, **columns), torch.device("cpu"), clip_and_scale)


def make_ppo(name, expert=None, normalize=False, **options):
    options |= {
        "learning_rate": 0.01,
        "network_settings": {"hidden_units": 16, "normalize": normalize},
    }
    options |= {"demo_path": "any"} if name == "gail" else {}
    return make_optimizer(
        SPEC, make_settings(reward_signals={name: options}), demonstrations=expert
    )


def make_signal(name, expert=None, **options):
    return make_ppo(name, expert, **options).signals[name]


def reward(signal, *arguments, **columns):
    return signal.reward(batch(*arguments, **columns)).mean().item()


def fit(signal, *batches, times=60):
    for _ in range(times):
        statistics = [signal.update(each, signal.draw(len(each))) for each in batches][-1]
    return {tag: value.item() for tag, value in statistics.items()}


def fix(signal, values):
    for name, tensor in signal.state().items():
        if name in values:
            tensor.fill_(values.pop(name))
    assert not values


def gradient(loss, parameter):
    (found,) = torch.autograd.grad(loss, parameter)
    assert found.abs().max() > 1e-3, "it would prove nothing"
    return found


def applied_gradient(signal, batch, name):
    """After Adam's first step, its first moment is a tenth of the gradient."""
    signal.update(batch, signal.draw(len(batch)))
    return 10 * signal.state()[f"adam.exp_avg.{name}"]


def test_curiosity_is_silent_until_it_has_learned_and_its_scaled_reward_is_at_most_one():
    signal = make_signal("curiosity", strength=0.25)
    assert reward(signal, 0, 100) == 0
    fit(signal, batch(), times=1)
    scaled = signal.evaluate(batch(0, 100))
    unscaled = signal.reward(batch(0, 100))
    assert (scaled.unique().item(), unscaled.unique().item()) == (1, 4)


def test_curiositys_losses_worked_by_hand():
    signal = make_signal("curiosity")
    outputs = {
        "forward_model.2.weight": 0,
        "forward_model.2.bias": 0.5,
        "inverse_model.2.weight": 0,
    }
    fix(signal, {"encoder.layers.1.weight": 0, **outputs})
    assert fit(signal, batch(continuous=[[1, 2]]), times=1) == pytest.approx(
        {
            "Losses/Curiosity Forward Loss": 16 * 0.5**2 / 2,
            "Losses/Curiosity Inverse Loss": 1 + 2**2 + math.log(3) + math.log(2),
        }
    )
    # Adam's first moment is a tenth of the gradient, in which the two weigh 2 and 8.
    moments = signal.state()
    assert moments["adam.exp_avg.forward_model.2.bias"][0].item() == pytest.approx(0.1 * 2 * 0.5)
    assert moments["adam.exp_avg.inverse_model.2.bias"][0].item() == pytest.approx(0.1 * 8 * -2)


def test_the_forward_loss_also_shapes_the_features_that_it_predicts():
    signal = make_signal("curiosity")
    same = batch(0, 1)
    # Neither model reads its input, so only the target can pass a gradient to the encoder.
    fix(signal, {"forward_model.2.weight": 0, "inverse_model.2.weight": 0})
    after = signal.encoder(same.observations_at(same.outcome[:1]))
    expected = gradient(2 * 0.5 * after.square().sum(), signal.encoder.layers[0].weight)
    torch.testing.assert_close(applied_gradient(signal, same, "encoder.layers.0.weight"), expected)


def test_curiosity_is_surprised_when_an_action_has_a_new_outcome():
    signal = make_signal("curiosity", strength=0.01)
    left = [[0, 0]]
    right = [[1, 0]]
    fit(signal, batch(0, -1, discrete=left), batch(0, 1, discrete=right), times=150)
    assert reward(signal, 0, 1, discrete=left) > 20 * reward(signal, 0, 1, discrete=right)


def test_rnd_rewards_the_summed_squared_error_and_tires_of_what_it_has_seen():
    signal = make_signal("rnd")
    inputs = batch(1).observations
    by_hand = (signal.predictor(inputs) - signal.target(inputs))[0].square().sum().item()
    assert reward(signal, 1) == pytest.approx(by_hand)
    assert fit(signal, batch(1), times=1) == pytest.approx({"Losses/RND Loss": by_hand})
    fit(signal, batch(1))
    assert reward(signal, 1) < min(by_hand, reward(signal, -1)) / 20


@pytest.mark.parametrize("name", ["curiosity", "rnd", "gail"])
def test_a_signals_normalizer_sees_each_step_once_and_gails_sees_the_experts_too(name):
    ppo = make_ppo(name, steps(count=5), normalize=True)
    for minibatch in ppo.prepare(steps(count=3), 0.0).minibatches:
        ppo.update(minibatch)
    assert ppo.state()[f"signals.{name}.normalizer.sensors.1.count"] == 1 + 3 + 5 * (name == "gail")


@pytest.mark.parametrize(("name", "bootstraps"), [("curiosity", 1), ("rnd", 1), ("gail", 0)])
def test_only_exploration_rewards_go_on_past_the_end_of_an_episode(name, bootstraps):
    ppo = make_ppo(name, strength=0, gamma=0.5)
    fix(ppo, {f"critic.heads.{name}.weight": 0, f"critic.heads.{name}.bias": 10})
    minibatch = next(iter(ppo.prepare(steps(), 0.0).minibatches))
    assert target_of(minibatch, "returns").unique().item() == 5 * bootstraps


def test_each_signal_has_its_own_gamma_and_value_head():
    signals = {"extrinsic": {"gamma": 0.25}, "rnd": {"gamma": 0.5, "strength": 0}}
    ppo = make_optimizer(SPEC, make_settings(reward_signals=signals, hyperparameters={"lambd": 1}))
    heads = {"extrinsic.weight": 0, "rnd.weight": 0, "rnd.bias": 8}
    fix(ppo, {f"critic.heads.{name}": value for name, value in heads.items()})
    fragment = make_fragment([DECISION, DECISION, TERMINATED], SPEC, reward=[0, 0, 2])
    minibatch = next(iter(ppo.prepare(make_trajectories(fragment), 0.0).minibatches))
    returns = target_of(minibatch, "returns")[steps_of(minibatch).decision.argsort()]
    assert returns.tolist() == [[0.5, 2], [2, 4]]


@pytest.mark.parametrize("logit", [-2.0, 3.0])
def test_gails_reward_and_loss_worked_by_hand(logit):
    signal = make_signal("gail")
    d = 1 / (1 + math.exp(-logit))
    fix(signal, {"head.weight": 0, "head.bias": logit})
    assert reward(signal) == pytest.approx(-math.log(1 - d), rel=1e-5)
    statistics = fit(signal, batch(), times=1)
    assert statistics["Losses/GAIL Loss"] == pytest.approx(-math.log(d) - math.log(1 - d), rel=1e-5)
    assert statistics["Policy/GAIL Expert Estimate"] == pytest.approx(d)
    assert statistics["Policy/GAIL Grad Mag Loss"] == pytest.approx(10, rel=1e-3), "D is flat"
    fix(signal, {"head.bias": 1000})
    assert reward(signal) == pytest.approx(-math.log(1e-7))


def test_the_gradient_penalty_covers_every_sensor():
    signal = make_signal("gail", steps(1))
    same = batch(1)
    inputs = [readings[:1].clone().requires_grad_() for readings in same.observations]
    signal.head(signal.encoder(inputs)).sigmoid().backward()
    slope = torch.cat([each.grad for each in inputs], dim=1).norm().item()
    penalty = fit(signal, same, times=1)["Policy/GAIL Grad Mag Loss"]
    assert penalty == pytest.approx(10 * (slope - 1) ** 2, rel=1e-4)
    assert penalty != pytest.approx(10 * (inputs[0].grad.norm().item() - 1) ** 2, rel=1e-3)


def test_the_discriminator_descends_its_cross_entropy_plus_ten_times_the_penalty():
    signal = make_signal("gail", steps(1))
    same = batch(1)
    inputs = [readings[:1].clone().requires_grad_() for readings in same.observations]
    d = signal.head(signal.encoder(inputs)).sigmoid().sum()
    slope = torch.cat(torch.autograd.grad(d, inputs, create_graph=True), dim=1).norm()
    expected = gradient(-d.log() - (1 - d).log() + 10 * (slope - 1) ** 2, signal.head.weight)
    found = applied_gradient(signal, same, "head.weight")
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


def test_vail_descends_the_divergence_with_the_weight_beta():
    signal = make_signal("gail", use_vail=True)
    # With a head of zeros, nothing but the constraint reaches the code.
    code = {"bottleneck.mean.weight": 0, "bottleneck.mean.bias": 0.5, "bottleneck.beta": 3}
    fix(signal, {"head.weight": 0, **code})
    found = applied_gradient(signal, batch(), "bottleneck.mean.bias")
    assert found.tolist() == pytest.approx([3 * 2 * 0.5] * 128)


def test_with_actions_gail_sees_whether_the_episode_ended_in_either_way():
    signal = make_signal("gail", use_actions=True)
    fragment = make_fragment([DECISION, DECISION, TERMINATED, DECISION, TRUNCATED], SPEC)
    alike = Batch.upload(make_trajectories(fragment), torch.device("cpu"), clip_and_scale)
    going_on, terminated, truncated = signal.reward(alike).tolist()
    assert terminated == pytest.approx(truncated)
    assert terminated != pytest.approx(going_on)


@pytest.mark.parametrize("use_vail", [False, True])
def test_gail_learns_to_reward_what_the_expert_saw(use_vail):
    signal = make_signal("gail", steps(0.5), use_vail=use_vail)
    fit(signal, batch(0.0), times=200)
    undecided = math.log(2)
    assert reward(signal, 0.5) > 1.2 * undecided
    assert reward(signal, 0.0) < 0.8 * undecided
    assert reward(signal, 0.5) == reward(signal, 0.5), "rewards carry no noise"


@pytest.mark.parametrize("use_actions", [False, True])
def test_gail_sees_actions_only_if_asked_and_then_on_the_experts_scale(use_actions):
    signal = make_signal(
        "gail", steps(continuous=1 / 3, discrete=[[1, 0]]), use_actions=use_actions
    )
    assert (reward(signal, discrete=[[1, 0]]) != reward(signal, discrete=[[0, 0]])) == use_actions
    # A raw 1 reaches Unity as a third, so nothing tells this policy from the expert.
    statistics = fit(signal, batch(continuous=1, discrete=[[1, 0]]), times=5)
    estimates = [statistics[f"Policy/GAIL {whose} Estimate"] for whose in ("Policy", "Expert")]
    assert estimates[0] == pytest.approx(estimates[1])


@pytest.mark.parametrize(("mean", "beta"), [(0.0, 0.0), (1.0, 0.0005 * (128 - 0.5))])
def test_vails_weight_follows_the_divergence_and_is_never_negative(mean, beta):
    signal = make_signal("gail", use_vail=True)
    fix(signal, {"bottleneck.mean.weight": 0, "bottleneck.mean.bias": mean})
    statistics = fit(signal, batch(), times=1)
    assert statistics["Losses/GAIL KL Loss"] == pytest.approx(128 * mean)
    assert statistics["Policy/GAIL Beta"] == pytest.approx(beta)
