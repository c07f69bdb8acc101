import numpy as np
import pytest

from tests.support.data import CUT, DECISION, TERMINATED, TRUNCATED, make_fragment
from trainer_service.optimizers.rollout_buffer import RolloutBuffer


def numbered(kinds, first=0, **columns):
    return make_fragment(kinds, obs_0=np.arange(len(kinds)) + first, **columns)


def steps(trajectories):
    """List (observation, next observation, ends a trajectory)."""
    numbers = trajectories.rows.observations[0][:, 0].astype(int)
    columns = numbers[trajectories.decision], numbers[trajectories.outcome], trajectories.is_last
    return list(zip(*(column.tolist() for column in columns), strict=True))


def test_agents_are_told_apart_by_stream_player_and_id():
    buffer = RolloutBuffer(1, 64)
    buffer.take(0, numbered([DECISION] * 3, player=[0, 1, 0], agent=[7, 7, -1]))
    buffer.take(1, numbered([DECISION, TERMINATED], 10, agent=7))
    buffer.take(0, numbered([TERMINATED] * 3, 20, player=[1, 0, 0], agent=[7, -1, 7]))
    assert sorted(steps(buffer.draw())) == [
        (0, 22, True),
        (1, 20, True),
        (2, 21, True),
        (10, 11, True),
    ]


def test_an_open_trajectory_is_ready_at_64_steps_and_its_last_row_opens_the_next():
    buffer = RolloutBuffer(1, 1000)
    buffer.take(0, numbered([DECISION] * 64))
    assert not buffer.is_due
    buffer.take(0, numbered([DECISION], 64))
    assert buffer.is_due
    assert steps(buffer.draw()) == [(n, n + 1, n == 63) for n in range(64)]
    assert (buffer.is_due, buffer.buffered) == (False, 1)
    buffer.take(0, numbered([TRUNCATED], 65))
    assert steps(buffer.draw()) == [(64, 65, True)]


def test_what_follows_the_last_whole_horizon_waits_for_the_next_update():
    buffer = RolloutBuffer(4, time_horizon=2)
    buffer.take(0, numbered([DECISION] * 6))
    assert steps(buffer.draw()) == [(0, 1, False), (1, 2, True), (2, 3, False), (3, 4, True)]
    assert buffer.buffered == 2


def test_a_cut_bootstraps_from_the_decision_that_it_discards():
    buffer = RolloutBuffer(1, 64)
    assert buffer.take(0, numbered([DECISION, DECISION, CUT, DECISION, DECISION])) == 1
    assert buffer.cut(0) == 1
    trajectories = buffer.draw()
    assert steps(trajectories) == [(0, 1, True), (3, 4, True)]
    assert (buffer.buffered, trajectories.open_episodes) == (0, frozenset())


def test_an_ending_without_a_decision_is_ignored():
    buffer = RolloutBuffer(1, 64)
    buffer.take(0, numbered([TERMINATED, DECISION, TERMINATED, TERMINATED, CUT]))
    assert steps(buffer.draw()) == [(1, 2, True)]


@pytest.mark.parametrize("seed", range(5))
def test_every_step_comes_out_once_however_the_rows_are_split(seed):
    rng = np.random.default_rng(seed)
    kinds = rng.choice([DECISION, TERMINATED, TRUNCATED, CUT], 5000, p=[0.97, 0.01, 0.01, 0.01])
    agents = rng.integers(6, size=5000)
    expected, last_decision = [], {}
    for number, (kind, agent) in enumerate(zip(kinds, agents, strict=True)):
        if (previous := last_decision.pop(agent, None)) is not None and kind != CUT:
            expected.append((previous, number))
        if kind == DECISION:
            last_decision[agent] = number

    rows, buffer = numbered(kinds, agent=agents), RolloutBuffer(300, time_horizon=70)
    found, discarded = [], 0
    for piece in np.split(np.arange(5000), np.sort(rng.integers(5000, size=200))):
        discarded += buffer.take(0, rows.select(piece))
        if buffer.is_due:
            found += (drawn := steps(buffer.draw()))
            assert len(drawn) >= 300
            assert np.diff([-1, *np.flatnonzero([last for *_, last in drawn])]).max() <= 70
    discarded += buffer.cut(0)
    found += steps(buffer.draw())

    assert sorted(step[:2] for step in found) == sorted(expected)
    assert (len(found) + discarded, buffer.buffered) == (rows.decisions, 0)
