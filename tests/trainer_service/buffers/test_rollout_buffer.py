from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import CUT, DECISION, INVALID, TERMINATED, TRUNCATED, make_fragment
from trainer_service.buffers.group_buffer import GroupBuffer
from trainer_service.buffers.rollout_buffer import RolloutBuffer


def numbered(kinds, first=0, **columns):
    return make_fragment(kinds, obs_0=np.arange(len(kinds)) + first, **columns)


def steps(trajectories):
    """List (observation, next observation, ends a trajectory)."""
    numbers = trajectories.rows.observations[0][:, 0].astype(int)
    columns = numbers[trajectories.decision], numbers[trajectories.outcome], trajectories.is_last
    return list(zip(*(column.tolist() for column in columns), strict=True))


def test_agents_are_told_apart_by_stream_player_and_id():
    buffer = RolloutBuffer(1, 64)
    buffer.add(0, numbered([DECISION] * 3, player=[0, 1, 0], agent=[7, 7, -1]))
    buffer.add(1, numbered([DECISION, TERMINATED], 10, agent=7))
    buffer.add(0, numbered([TERMINATED] * 3, 20, player=[1, 0, 0], agent=[7, -1, 7]))
    assert sorted(steps(buffer.pop_trajectories())) == [
        (0, 22, True),
        (1, 20, True),
        (2, 21, True),
        (10, 11, True),
    ]


def test_an_open_trajectory_is_ready_at_64_steps_and_its_last_row_opens_the_next():
    buffer = RolloutBuffer(1, 1000)
    buffer.add(0, numbered([DECISION] * 64))
    assert not buffer.is_due
    buffer.add(0, numbered([DECISION], 64))
    assert buffer.is_due
    assert steps(buffer.pop_trajectories()) == [(n, n + 1, n == 63) for n in range(64)]
    assert (buffer.is_due, buffer.buffered) == (False, 1)
    buffer.add(0, numbered([TRUNCATED], 65))
    assert steps(buffer.pop_trajectories()) == [(64, 65, True)]


def test_what_follows_the_last_whole_horizon_waits_for_the_next_update():
    buffer = RolloutBuffer(4, time_horizon=2)
    buffer.add(0, numbered([DECISION] * 6))
    assert steps(buffer.pop_trajectories()) == [
        (0, 1, False),
        (1, 2, True),
        (2, 3, False),
        (3, 4, True),
    ]
    assert buffer.buffered == 2


@pytest.mark.parametrize("kind", [RolloutBuffer, GroupBuffer])
@pytest.mark.parametrize(("agents", "length"), [(1200, 2), (100, 21), (16, 64)])
def test_many_agents_shorten_the_open_trajectories_instead_of_waiting(kind, agents, length):
    buffer = kind(1024, 64)
    lengths = []
    for tick in range(2 * length + 1):
        buffer.add(0, numbered([DECISION] * agents, agent=np.arange(agents), tick=tick))
        if buffer.is_due:
            lengths.append(len(buffer.pop_trajectories()) / agents)
    assert (lengths, buffer.buffered) == ([length, length], agents)


def test_a_cut_bootstraps_from_the_decision_that_it_discards():
    buffer = RolloutBuffer(1, 64)
    assert buffer.add(0, numbered([DECISION, DECISION, CUT, DECISION, DECISION])).total() == 1
    assert buffer.end_stream(0) == 1
    trajectories = buffer.pop_trajectories()
    assert steps(trajectories) == [(0, 1, True), (3, 4, True)]
    assert (buffer.buffered, trajectories.open_episodes) == (0, frozenset())


def test_an_ending_without_a_decision_is_ignored():
    buffer = RolloutBuffer(1, 64)
    buffer.add(0, numbered([TERMINATED, DECISION, TERMINATED, TERMINATED, CUT]))
    assert steps(buffer.pop_trajectories()) == [(1, 2, True)]


def reference(rows):
    """Follow each agent on its own, and list its steps and why its other decisions are lost."""
    pairs = []
    lost = Counter()
    last_decision = {}
    for number, (kind, *agent) in enumerate(rows):
        if (previous := last_decision.pop(tuple(agent), None)) is not None:
            if kind in (CUT, INVALID):
                lost["reset_or_crash" if kind == CUT else "invalid_value"] += 1
            else:
                pairs.append((previous, number))
        if kind == DECISION:
            last_decision[tuple(agent)] = number
    return pairs, lost, len(last_decision)


# A kind, a player and an id, repeated so that some trajectories are long.
RUNS = st.tuples(
    st.sampled_from([DECISION] * 4 + [TERMINATED, TRUNCATED, CUT, INVALID]),
    st.integers(0, 1),
    st.sampled_from([0, 1, -1, 2**31 - 1]),
    st.sampled_from([1, 1, 2, 5, 70]),
)


@given(
    st.lists(RUNS, min_size=1, max_size=40),
    st.lists(st.integers(0, 400), max_size=20),
    st.integers(1, 100),
    st.integers(1, 100),
)
def test_every_step_comes_out_once_however_the_rows_are_split(runs, cuts, buffer_size, horizon):
    rows = [row for *row, repeats in runs for _ in range(repeats)]
    kinds, players, agents = zip(*rows, strict=True)
    table = numbered(kinds, player=players, agent=agents)
    buffer = RolloutBuffer(buffer_size, horizon)
    found = []
    lost = Counter()
    for piece in np.split(np.arange(len(rows)), sorted(cuts)):
        lost += buffer.add(0, table.select(piece))
        if buffer.is_due:
            found += (popped := steps(buffer.pop_trajectories()))
            assert len(popped) >= buffer_size
            assert np.diff([-1, *np.flatnonzero([last for *_, last in popped])]).max() <= horizon
    still_open = buffer.end_stream(0)
    found += steps(buffer.pop_trajectories()) if buffer.buffered else []

    pairs, *rest = reference(rows)
    assert (sorted(step[:2] for step in found), lost, still_open) == (sorted(pairs), *rest)
    assert buffer.buffered == 0
    for (_, outcome, is_last), (decision, *_) in pairwise(found):
        assert is_last or decision == outcome, "a trajectory is one agent's, and in order"
