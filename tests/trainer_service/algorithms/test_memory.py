"""The learner's view of memory, checked against stepping each agent alone through its episode."""

from collections import defaultdict

import numpy as np
import pytest
import torch

from tests.support.data import (
    DECISION,
    MEMORY,
    TERMINATED,
    TRUNCATED,
    make_fragment,
    make_optimizer,
    make_settings,
    make_spec,
    steps_of,
    target_of,
)
from trainer_service.buffers.rollout_buffer import RolloutBuffer
from trainer_service.core.specs import ActionSpec

SPEC = make_spec(ActionSpec(1), sensors=(2,))
GAMMA = 0.5
SIZE = MEMORY["memory_size"]


def recurrent_ppo(shared_critic=False):
    """A PPO that does not learn, and whose returns are just GAMMA times the next value."""
    hyperparameters = {"learning_rate": 0, "learning_rate_schedule": "constant", "lambd": 0}
    settings = make_settings(
        hyperparameters=hyperparameters | {"batch_size": 12, "shared_critic": shared_critic},
        network_settings={"hidden_units": 8, "memory": MEMORY},
        reward_signals={"extrinsic": {"gamma": GAMMA}},
    )
    return make_optimizer(SPEC, settings)


@torch.no_grad()
def play(ppo, rows):
    """Yield rows of agents that act at different rates, numbered by `tick`, with their values."""
    rng = np.random.default_rng(0)
    critic = ppo.critic.trunk or ppo.policy.trunk
    memories = defaultdict(lambda: torch.zeros(2, 1, SIZE))
    for number in range(rows):
        agent = rng.choice(4, p=[0.5, 0.3, 0.15, 0.05])
        observation = torch.tensor(rng.normal(size=(1, 2)))
        kind = TRUNCATED if agent in memories and rng.random() < 0.06 else DECISION
        policy_memory, critic_memory = memories[agent]
        output = ppo.policy.act(
            [observation.float()], None, policy_memory, {"continuous": torch.ones(1, 1)}
        )
        features, critic_memory = critic([observation.float()], critic_memory)
        memories[agent] = output.memory, critic_memory
        if kind != DECISION:
            del memories[agent]
        row = {
            "obs_0": observation,
            "memory": policy_memory,
            "log_probs": output.log_probs,
            **output.raw,
        }
        fragment = make_fragment([kind], SPEC, SIZE, agent=agent, tick=number, **row)
        yield fragment, ppo.critic.heads(features).item()


@pytest.mark.parametrize("shared_critic", [False, True])
def test_each_agent_keeps_its_own_memory_across_fragments_updates_and_episodes(shared_critic):
    ppo = recurrent_ppo(shared_critic)
    buffer = RolloutBuffer(15, time_horizon=6, sequence_length=4)
    true_values = []
    updates = 0
    for fragment, value in list(play(ppo, rows=200)):
        true_values.append(value)
        buffer.add(0, fragment)
        if not buffer.is_due:
            continue
        updates = updates + 1
        trajectories = buffer.pop_trajectories()
        values = torch.tensor(true_values)[trajectories.rows.tick]
        for minibatch in ppo.prepare(trajectories, 0.0).minibatches:
            steps = steps_of(minibatch)
            names = ("proximal_log_probs", "weighted_advantages", "returns")
            proximal, advantage, returns = (target_of(minibatch, name) for name in names)
            torch.testing.assert_close(proximal, steps.behavior_log_probs)
            torch.testing.assert_close(returns[:, 0], GAMMA * values[steps.outcome])
            # Unrolled in sequences, both networks say the same again: the ratios are all 1.
            statistics = ppo.update(minibatch)
            value_loss = (values[steps.decision] - returns[:, 0]).square().mean()
            torch.testing.assert_close(statistics["Losses/Value Loss"], value_loss)
            torch.testing.assert_close(statistics["Losses/Policy Loss"], advantage.mean().abs())
    assert updates >= 8


def test_a_steps_loss_reaches_back_through_its_sequence_and_no_further():
    ppo = recurrent_ppo()
    buffer = RolloutBuffer(1, time_horizon=99)
    buffer.add(0, make_fragment([DECISION] * 8 + [TERMINATED], SPEC, SIZE))
    minibatch = next(iter(ppo.prepare(buffer.pop_trajectories(), 0.0).minibatches))
    steps = steps_of(minibatch)
    sequences = minibatch.indices.sequences
    memory = minibatch.indices.gather_first(minibatch.data.policy_memory)
    observation = steps.observations[0].requires_grad_()
    features = ppo.policy.trunk.unroll([observation], memory, sequences)
    features[steps.decision == 6].sum().backward()
    assert sorted(steps.decision[observation.grad.any(dim=1)].tolist()) == [4, 5, 6]


def test_an_open_trajectory_waits_until_it_fills_a_long_sequence():
    buffer = RolloutBuffer(1, time_horizon=1000, sequence_length=100)
    buffer.add(0, make_fragment([DECISION] * 100))
    assert not buffer.is_due
    buffer.add(0, make_fragment([DECISION]))
    assert buffer.is_due
