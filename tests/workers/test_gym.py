import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

from tests.support.in_process import reaches, run_settings, shipped_settings, train
from trainer_service.core.errors import CorralError
from trainer_service.core.fragment import RowKind
from trainer_service.core.protocol import Brain
from trainer_service.core.simulation import Actions, Reply
from trainer_service.core.specs import ActionSpec
from workers.envs.gym.simulation import make_simulation
from workers.envs.gym.spaces import Actuator, sensors_of

PICTURE = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)
TWO_FRAMES = np.concatenate([PICTURE.transpose(2, 0, 1), PICTURE.transpose(2, 0, 1) + 50])
SQUARE_FRAMES = np.arange(96, dtype=np.uint8).reshape(2, 3, 4, 4)


@pytest.mark.parametrize(
    ("space", "value", "expected"),
    [
        (spaces.Box(-9, 9, (2, 2), float), [[1, 2], [3, 4]], np.float32([1, 2, 3, 4])),
        (spaces.Box(-9, 9, ()), 5, np.float32([5])),
        (spaces.Discrete(3, start=-1), 0, np.float32([0, 1, 0])),
        (spaces.MultiDiscrete([2, 3]), np.array([1, 0]), np.float32([0, 1, 1, 0, 0])),
        (spaces.MultiBinary(2), np.array([1, 0]), np.float32([1, 0])),
        (spaces.Box(0, 255, (4, 2, 3), np.uint8), PICTURE, PICTURE.transpose(2, 0, 1)),
        (spaces.Box(0, 255, (3, 2, 4), np.uint8), PICTURE.T, PICTURE.T),
        (spaces.Box(0, 255, (2, 3), np.uint8), PICTURE[0], PICTURE[:1]),
        (spaces.Box(0, 1, (4, 2, 3)), PICTURE / 32, np.float32(PICTURE.transpose(2, 0, 1) / 32)),
        (spaces.Box(0, 255, (2, 4, 2, 3), np.uint8), [PICTURE, PICTURE + 50], TWO_FRAMES),
        (spaces.Box(0, 255, (2, 3, 4, 4), np.uint8), SQUARE_FRAMES, SQUARE_FRAMES.reshape(6, 4, 4)),
        (
            spaces.Box(0, 1, (2, 3, 4, 4)),
            SQUARE_FRAMES / 128,
            SQUARE_FRAMES.reshape(6, 4, 4) / np.float32(128),
        ),
    ],
    ids=lambda each: type(each).__name__,
)
def test_an_observation_space_becomes_a_vector_or_an_image(space, value, expected):
    (sensor,) = sensors_of(space)
    np.testing.assert_array_equal(sensor.read([value]), expected[None], strict=True)
    assert sensor.spec.is_8_bit is (expected.dtype == np.uint8)
    assert ("8-bit" in sensor.spec.describe()) == sensor.spec.is_8_bit


def test_each_part_of_a_dict_or_a_tuple_is_a_sensor():
    parts = {"a": spaces.Discrete(2), "b": spaces.Tuple([spaces.Box(0, 9, (1,))] * 2)}
    value = {"b": ([3], [4]), "a": 1}
    found = {s.spec.name: s.read([value]).tolist() for s in sensors_of(spaces.Dict(parts))}
    assert found == {"a": [[0, 1]], "b.0": [[3]], "b.1": [[4]]}


def test_actions_are_scaled_to_their_bounds_and_put_back_together():
    space = spaces.Dict(
        arm=spaces.Box(np.float32([[0, -2, 10]]), np.float32([[4, 2, 20]])),
        gear=spaces.Discrete(3, start=-1),
        rest=spaces.Tuple([spaces.MultiDiscrete([2, 5], start=[1, 0]), spaces.Box(0, 10, (), int)]),
    )
    actuator = Actuator(space)
    assert actuator.spec == ActionSpec(4, (3, 2, 5))
    actions = Actions(np.float32([[0] * 4, [-1, 0.5, 1, 0.15]]), np.array([[2, 0, 0], [0, 1, 4]]))
    assert actuator.batch(actions) in gymnasium.vector.utils.batch_space(space, 2)
    _, action = actuator.by_agent(actions)
    assert action in space
    np.testing.assert_equal(action, {"arm": [[0, 1, 20]], "gear": -1, "rest": ([2, 4], 6)})


@pytest.mark.parametrize(
    ("space", "message"),
    [(spaces.Box(0, np.inf, (1,)), "finite bounds"), (spaces.Text(3), "Text.* cannot be trained")],
)
def test_an_unusable_space_is_named(space, message):
    with pytest.raises(CorralError, match=message):
        Actuator(space)


class Counter(gymnasium.Env):
    observation_space = spaces.Box(0, 9, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = np.zeros(1, np.float32)
        return self.count, {}

    def step(self, action):
        self.count += 1  # In place, as many environments do it.
        return self.count, 0.5, action == 1, False, {}


def test_episodes_end_in_either_way_with_their_last_observation():
    gymnasium.register("test/Counter-v0", Counter, max_episode_steps=2, disable_env_checker=True)
    simulation = make_simulation("test/Counter-v0", seed=0, copies=3)
    brain = Brain("Counter-v0")
    first = simulation.step(Reply(reset=True))
    for choices in ([0, 0, 1], [0, 1, 0]):
        tick = simulation.step(Reply({brain: Actions(np.empty((3, 0)), np.array([choices]).T)}))
    ended = tick.endings[brain]
    deciding = tick.decisions[brain]
    assert ended.kind.tolist() == [RowKind.TRUNCATED, RowKind.TERMINATED]
    assert ended.observations[0].tolist() == [[2], [2]]
    assert ended.reward.tolist() == [0.5, 0.5]
    assert deciding.observations[0].tolist() == [[0], [0], [1]]
    assert deciding.reward.tolist() == [0, 0, 0.5]
    assert not first.decisions[brain].observations[0].any()


@pytest.mark.parametrize("reward", [np.array([0.5]), [[0.5]], np.ones(2), None])
def test_a_reward_may_be_an_array_of_one_value(reward):
    name = f"test/Rewarded{id(reward)}-v0"
    step = Actions(np.empty((1, 0)), np.zeros((1, 1), int))
    gymnasium.register(
        name,
        lambda: gymnasium.wrappers.TransformReward(Counter(), lambda _: reward),
        disable_env_checker=True,
    )
    simulation = make_simulation(name, seed=0, copies=1)
    (brain,) = simulation.step(Reply(reset=True)).decisions
    if reward is None or np.size(reward) > 1:
        with pytest.raises(CorralError, match="A reward must be one number"):
            simulation.step(Reply({brain: step}))
    else:
        assert simulation.step(Reply({brain: step})).decisions[brain].reward == 0.5


class Brittle(Counter):
    def __init__(self, steps):
        self.steps_left = steps

    def step(self, action):
        self.steps_left -= 1
        if self.steps_left < 0:
            raise FloatingPointError("the physics blew up")
        return super().step(action)

    def close(self):
        assert self.steps_left >= 0


def train_brittle(tmp_path, steps):
    name = f"Brittle{steps}-v0"
    gymnasium.register(name, Brittle, kwargs={"steps": steps}, disable_env_checker=True)
    run = train(run_settings(tmp_path, {"env_path": f"gym:{name}"}, {"max_steps": 1000}))
    return run.learner.outcome.error, run.behavior(name)


def test_an_environment_that_raises_is_made_anew_and_the_run_goes_on(tmp_path, caplog):
    error, stats = train_brittle(tmp_path, steps=400)
    assert error is None
    assert stats.step >= 1000
    assert caplog.text.count("FloatingPointError: the physics blew up") >= 2
    assert stats.ledger.discarded.keys() == {"reset_or_crash"}


def test_an_environment_that_cannot_take_one_step_ends_the_run(tmp_path):
    error, _ = train_brittle(tmp_path, steps=0)
    assert "in step\n" in str(error)
    assert str(error).endswith("FloatingPointError: the physics blew up")


def test_each_copy_has_its_own_seed_from_the_players():
    def first_readings(seed):
        tick = make_simulation("CartPole-v1", seed, copies=2).step(Reply(reset=True))
        return tick.decisions[Brain("CartPole-v1")].observations[0].tolist()

    assert first_readings(1) == first_readings(1) != first_readings(2)
    assert first_readings(1)[0] != first_readings(1)[1]


@pytest.mark.long
def test_cartpole_is_balanced_with_the_shipped_configuration(tmp_path):
    assert reaches(490, shipped_settings(tmp_path, "gym:CartPole-v1"))


@pytest.mark.parametrize("copies", [2, 8], ids=["separate", "vector"])
def test_each_copy_gets_its_own_action_and_an_episode_ends_once(copies):
    simulation = make_simulation("CartPole-v1", 0, copies)
    brain = Brain("CartPole-v1")
    tick = simulation.step(Reply(reset=True))
    lengths = np.zeros(copies)
    endings = 0
    for _ in range(60):
        actions = {}
        if entries := tick.decisions.get(brain):
            assert (entries.reward == (lengths[entries.agent] > 0)).all()
            lengths[entries.agent] += 1
            actions[brain] = Actions(np.empty((len(entries), 0)), entries.agent[:, None] % 2)
        tick = simulation.step(Reply(actions))
        if ended := tick.endings.get(brain):
            velocities = ended.observations[0][:, 1]
            assert ((velocities > 0) == ended.agent % 2).all()
            assert (ended.kind == RowKind.TERMINATED).all()
            assert set(lengths[ended.agent]) <= set(range(8, 12))
            lengths[ended.agent] = 0
            endings = endings + len(ended)
    assert endings >= 5 * copies


def test_a_vector_environment_is_used_only_if_its_spaces_are_the_same(monkeypatch):
    def reset_with_vector(observations):
        def make(num_envs, **_options):
            vector = CartPoleVectorEnv(num_envs)
            vector.single_observation_space = observations or vector.single_observation_space
            vector.reset = lambda **_: (np.full((num_envs, 4), 7.0), {})
            return vector

        monkeypatch.setattr(gymnasium.spec("CartPole-v1"), "vector_entry_point", make)
        (entries,) = make_simulation("CartPole-v1", 0, 8).step(Reply(reset=True)).decisions.values()
        return (entries.observations[0] == 7).all()

    assert reset_with_vector(None)
    assert not reset_with_vector(spaces.Box(0, 9, (4,)))


def test_an_id_whose_vector_environment_fails_runs_as_separate_copies(monkeypatch):
    monkeypatch.setattr(gymnasium.spec("CartPole-v1"), "vector_entry_point", "no_such:Module")
    (entries,) = make_simulation("CartPole-v1", 0, 8).step(Reply(reset=True)).decisions.values()
    assert len(entries) == 8
