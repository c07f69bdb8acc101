import numpy as np
import pytest
import torch

from tests.support.data import (
    CUT,
    DECISION,
    SPEC,
    TERMINATED,
    TRUNCATED,
    make_fragment,
    make_optimizer,
    make_settings,
)
from trainer_service.buffers.group_buffer import GroupBuffer
from trainer_service.buffers.packed_episodes import PackedEpisodes
from trainer_service.compute.batch import Batch


def ticks(*by_tick, start=0, **columns):
    """An entry is (agent, kind) and perhaps a reward. Its observation is 10 * tick + agent."""
    rows = [
        (tick, *entry, 0)[:4] for tick, entries in enumerate(by_tick, start) for entry in entries
    ]
    tick, agent, kind, reward = np.array(rows).T
    columns = {"group": 1, "obs_0": 10 * tick + agent} | columns
    return make_fragment(kind, tick=tick, agent=agent, reward=reward, **columns)


def collect(*fragments, buffer=None):
    buffer = buffer or GroupBuffer(1, time_horizon=1)
    for fragment in fragments:
        buffer.add(0, fragment)
    return buffer.pop_trajectories()


def groups_by_step(trajectories):
    """Map each step's observation to (group, next group, others' reward, group is over)."""
    (members, teammate_reward, is_over) = trajectories.groups
    observations = trajectories.rows.observations[0]

    def group(row):
        return sorted(int(observations[member, 0]) for member in members[row] if member >= 0)

    return {
        int(observations[d, 0]): (group(d), group(o), teammate_reward[o], is_over[o])
        for d, o in zip(trajectories.decision, trajectories.outcome, strict=True)
    }


def test_members_leave_and_join_and_one_that_leaves_is_followed_by_those_who_remain():
    fragment = ticks(
        [(1, DECISION, 99), (2, DECISION)],
        [(1, TERMINATED, 5), (2, DECISION, 1)],
        [(2, DECISION), (3, DECISION, 99)],
        [(2, TERMINATED, 2), (3, TERMINATED, 4), (1, DECISION), (2, DECISION)],
    )
    assert groups_by_step(collect(fragment)) == {
        1: ([1, 2], [12], 1, False),
        2: ([1, 2], [12], 5, False),
        12: ([12], [22, 23], 0, False),
        22: ([22, 23], [32, 33], 4, True),
        23: ([22, 23], [32, 33], 2, True),
    }


def test_an_interrupted_group_is_bootstrapped_and_a_cut_one_is_forgotten():
    both = [(1, DECISION), (2, DECISION)]
    interrupted = ticks(both, [(1, TRUNCATED), (2, TRUNCATED)])
    assert groups_by_step(collect(interrupted))[1] == ([1, 2], [11, 12], 0, False)
    cut = ticks(both, [(1, CUT), (2, CUT), (1, DECISION)], [(1, TERMINATED)])
    assert groups_by_step(collect(cut)) == {11: ([11], [21], 0, True)}


def test_a_slow_member_is_seen_by_its_newest_row_even_after_that_was_trained_on():
    buffer = GroupBuffer(1, time_horizon=1)
    first = ticks([(1, DECISION), (2, DECISION)], [(1, DECISION, 3)])
    assert groups_by_step(collect(first, buffer=buffer)) == {1: ([1, 2], [2, 11], 0, False)}
    second = ticks([(1, DECISION, 4), (2, DECISION, 1)], start=2)
    assert groups_by_step(collect(second, buffer=buffer)) == {
        2: ([1, 2], [21, 22], 7, False),
        11: ([2, 11], [21, 22], 1, False),
    }
    assert len(buffer._row_groups) == 2


@pytest.mark.parametrize("apart", [{"group": 0}, {"group": [1, 2] * 2}, {"player": [0, 1] * 2}])
def test_agents_of_no_group_or_of_another_are_alone(apart):
    fragment = ticks([(1, DECISION), (2, DECISION)], [(1, TERMINATED), (2, DECISION, 1)], **apart)
    assert groups_by_step(collect(fragment)) == {1: ([1], [11], 0, True), 2: ([2], [12], 0, False)}


def test_a_group_is_over_when_its_last_survivor_has_moved_to_another():
    both = [(1, DECISION), (2, DECISION)]
    fragment = ticks(both, [(1, TERMINATED), (2, DECISION)], group=[1, 1, 1, 2])
    assert groups_by_step(collect(fragment)) == {
        1: ([1, 2], [11], 0, True),
        2: ([1, 2], [12], 0, False),
    }


def make_poca():
    settings = make_settings(trainer_type="poca", reward_signals={"extrinsic": {"gamma": 0.5}})
    return make_optimizer(SPEC, settings)


@torch.no_grad()
def estimate_values(poca, trajectories):
    cpu = torch.device("cpu")
    steps = Batch.upload(trajectories, cpu)
    return poca.critic.estimate_values(steps, PackedEpisodes(trajectories, cpu, 256), None)


def test_a_baseline_knows_every_action_but_the_agents_own_and_a_value_knows_none():
    poca = make_poca()
    rows = ([(1, DECISION), (2, DECISION)], [(1, TRUNCATED), (2, TRUNCATED)])
    still, moving = (
        estimate_values(poca, collect(ticks(*rows, continuous=[a, 0, 0, 0]))) for a in (0, 3)
    )
    assert still.values.equal(moving.values)
    torch.testing.assert_close(still.values[0], still.values[1])
    assert (still.baselines == moving.baselines).flatten().tolist() == [True, False]


def test_a_return_holds_everyones_reward_and_after_an_early_end_the_survivors_value():
    poca = make_poca()
    fragment = ticks(
        [(1, DECISION), (2, DECISION)],
        [(1, TERMINATED, 1), (2, DECISION, 2)],
        [(2, TERMINATED)],
        group_reward=[0, 0, 4, 4, 8],
    )
    minibatch = next(iter(poca.prepare(trajectories := collect(fragment), 0.0).minibatches))
    survivors_value = estimate_values(poca, trajectories).values[2, 0].item()
    expected = [7 + 0.5 * survivors_value] * 2 + [8]
    assert minibatch.data.returns[:, 0].tolist() == pytest.approx(expected)
