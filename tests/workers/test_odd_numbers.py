import numpy as np
import pytest

from tests.support.data import BUFFER, DECISION, GRID, INVALID, TERMINATED, TRUNCATED, make_spec
from tests.support.in_process import lamp_settings, reaches
from trainer_service.core.simulation import AgentSteps
from workers.rollout.outliers import OutlierFilter
from workers.rollout.validation import ObservationValidator

SAC = {
    "trainer_type": "sac",
    "hyperparameters": {"batch_size": 32, "steps_per_update": 8, "learning_rate": 0.01}
    | {"init_entcoef": 0.01},
    "network_settings": {"hidden_units": 16},
}
SPEC = make_spec(sensors=(3, BUFFER, GRID))


@pytest.mark.parametrize(
    ("fault", "behavior", "warning"),
    [
        (["--nan-at-goal"], {}, "observed nan at index 0 of the sensor 'Eye'"),
        (["--spike", "1e12"], SAC, "1e+12 at index 1 of the sensor 'Eye'"),
        (["--spike", "1e6"], {}, "1e+06 at index 1 of the sensor 'Eye'"),
        (["--reward-spike", "1e9"], SAC, "1e+09 at its reward"),
    ],
)
def test_a_scene_with_one_odd_number_is_learned(tmp_path, caplog, fault, behavior, warning):
    assert reaches(0.95, lamp_settings(tmp_path, *fault, behavior=behavior | {"max_steps": 6000}))
    assert warning in caplog.text


def entries(agents=16, kind=DECISION):
    rng = np.random.default_rng(0)
    return AgentSteps(
        SPEC,
        agent=np.arange(agents),
        kind=np.full(agents, kind),
        observations=tuple(
            rng.uniform(-1, 1, (agents, *each.shape)).astype("f4") for each in SPEC.observations
        ),
        action_mask=np.ones((agents, SPEC.actions.choices), bool),
        reward=np.zeros(agents, "f4"),
        group_reward=np.zeros(agents, "f4"),
        group=np.zeros(agents, int),
    )


def columns(each):
    return (*each.observations, each.reward, each.group_reward)


class Filtered:
    def __init__(self, agents=16, clean_messages=3):
        self.agents = agents
        self.notices = []
        self.filter = OutlierFilter(SPEC, self.notices.append)
        self.wait(clean_messages)

    def wait(self, messages):
        clean = entries(self.agents)
        assert all(self.filter(clean) is clean for _ in range(messages))

    def __call__(self, value, column=0, place=(0, 1)):
        given = entries(self.agents)
        columns(given)[column][place] = value
        return columns(self.filter(given))[column][place]


@pytest.mark.parametrize("value", [3e4, -1e6, 1e12])
@pytest.mark.parametrize(
    ("column", "place"), [(0, (0, 1)), (1, (2, 3, 0)), (2, (5, 1, 7, 7)), (3, 4), (4, 4)]
)
def test_a_spike_is_clipped_to_the_range_seen(value, column, place):
    filtered = Filtered()
    assert filtered(value, column, place) == np.sign(value)
    assert f"{value:g}" in filtered.notices[0].text


def test_a_spike_is_judged_by_its_own_index():
    filtered = Filtered(clean_messages=0)
    filtered(20_000, place=(slice(None), 0))
    assert (filtered(20_000, place=(slice(None), 0)) == 20_000).all()
    assert not filtered.notices
    assert filtered(20_000) == 1


def test_rare_spikes_never_become_the_range_even_if_every_agent_has_them():
    filtered = Filtered(agents=200)
    for _ in range(60):
        assert (filtered(1e9, place=(slice(None), 1)) == 1).all()
        filtered.wait(50)


@pytest.mark.parametrize("agents", [1, 16])
def test_a_spike_in_the_very_first_message_is_left_out_and_sets_no_range(agents):
    filtered = Filtered(agents, clean_messages=0)
    first = entries(agents)
    first.observations[0][:, 1] = 1e6
    assert (filtered.filter(first).kind == INVALID).all()
    filtered.wait(1)
    assert "1e+06 at index 1" in filtered.notices[0].text
    assert filtered(1e6) == 1


def test_an_agent_that_stays_exploded_for_a_long_episode_is_not_believed():
    filtered = Filtered()
    assert {filtered(1e12) for _ in range(3000)} == {1}


def test_spikes_that_lie_far_apart_do_not_add_up():
    filtered = Filtered()
    for _ in range(4):
        assert filtered(3e4) == 1
        filtered.wait(5000)


def test_an_explosion_does_not_widen_the_range_as_it_grows():
    filtered = Filtered()
    assert max(filtered(30.0**power) for power in range(1, 10)) < 1e5


@pytest.mark.parametrize(
    ("agents", "value", "max_clipped"),
    [(1, 2e3, 2), (1, 1e6, 50), (16, 1e6, 3), (500, 1e6, 3), (16, 1e9, 70), (5000, 1e9, 70)],
)
def test_a_range_that_really_changes_gets_through(agents, max_clipped, value):
    filtered = Filtered(agents)
    seen = [filtered(value, place=(slice(None), 1))[0] for _ in range(80)]
    assert set(seen[max_clipped:]) == {value}


@pytest.mark.parametrize(("value", "column", "place"), [(360, 0, (0, 1)), (1, 3, 0), (1e4, 3, 0)])
def test_a_rare_honest_value_gets_through_the_first_time(value, column, place):
    filtered = Filtered(clean_messages=1000)
    assert filtered(value, column, place) == value
    assert not filtered.notices


def test_a_very_large_rare_reward_is_the_best_so_far_and_is_believed_the_third_time():
    filtered = Filtered()
    seen = []
    for _ in range(4):
        seen.append(filtered(1e6, column=3, place=0))
        filtered.wait(1000)
    assert seen == [1, 1, 1e6, 1e6]
    assert "now trained on as they are" in filtered.notices[-1].text


@pytest.mark.parametrize(
    ("kind", "reward", "expected"),
    [(TERMINATED, 1, TERMINATED), (TERMINATED, np.nan, INVALID), (TRUNCATED, 1, INVALID)],
)
def test_only_a_terminal_step_can_do_without_its_last_observation(kind, reward, expected):
    given = entries(1, kind)
    given.observations[0][0, 1] = np.nan
    given.reward[0] = reward
    validated = ObservationValidator(lambda _notice: None)(given)
    assert validated.kind[0] == expected
    assert all(np.isfinite(each).all() for each in columns(validated))
