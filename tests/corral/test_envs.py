"""`corral.envs` and `corral.load_model`, over Unity's protocol."""

import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import vector as wrappers
from pettingzoo.test import parallel_api_test

import corral
import corral.envs
from corral.envs.parallel import UnityParallelEnv
from corral.envs.slots import AgentSlots
from tests.support.in_process import shipped_settings, train
from tests.support.processes import CORRAL, ROOT, TEST_PLAYER, free_port, make_build, python
from tests.support.slider_scene import Slider
from trainer_service.core.fragment import RowKind
from trainer_service.core.protocol import Brain
from trainer_service.core.simulation import Actions, AgentSteps, Tick
from workers.scenes import catalog

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*infinity")]

SLIDER = [sys.executable, "-m", "tests.support.slider_scene"]


@pytest.fixture
def build(tmp_path):
    return lambda *command: make_build(tmp_path, list(command))


def test_one_agent_passes_gymnasiums_check(build):
    with corral.envs.make(build(*SLIDER), env_args=["--agents", 1], seed=3) as env:
        check_env(env, skip_render_check=True)
        seen = [env.reset(seed=seed)[0].tolist() for seed in (1, 2, 1)]
        assert seen[0] == seen[2] != seen[1]


def test_an_episode_ends_with_its_last_observation_and_the_next_follows(build):
    with corral.envs.make(build(*SLIDER, "--agents", 1), seed=0) as env:
        for direction in (1, -1, 1):  # towards the mark, or away from it until Max Step
            (position, mark), _ = env.reset()
            terminated = truncated = False
            while not (terminated or truncated):
                push = direction * np.clip((mark - position) / 0.25, -1, 1)
                (position, same_mark), reward, terminated, truncated, _ = env.step([push])
            assert same_mark == mark
            assert terminated == (direction > 0)
            assert truncated == (direction < 0)
            assert (reward > 0.9) == (direction > 0)
        env.reset()
        for action in ([np.nan], [1, 2], "left", {"discrete": 1}):
            with pytest.raises(corral.CorralError, match="is not an action"):
                env.step(action)


@pytest.mark.long
def test_stable_baselines_learns(build):
    from stable_baselines3 import PPO

    with corral.envs.make(build(*SLIDER, "--agents", 1), seed=0) as env:
        ppo = PPO("MlpPolicy", env, n_steps=512, learning_rate=3e-3, seed=0, device="cpu").learn(
            8000
        )
    assert np.mean([episode["r"] for episode in ppo.ep_info_buffer]) > 0.7


@pytest.mark.parametrize(
    "command",
    [[*CORRAL, "play", "fencing"], [*CORRAL, "play", "drawbridge"], [*TEST_PLAYER, "--late"]],
    ids=["teams", "groups", "agents that come and go"],
)
def test_any_scene_passes_pettingzoos_check(build, command):
    with closing(corral.envs.make_parallel(build(*command))) as env:
        parallel_api_test(env, num_cycles=100)


def test_parallel_agents_get_their_own_actions_and_rewards(build):
    with closing(corral.envs.make_parallel(build(*CORRAL, "play", "fencing"))) as env:
        observations, infos = env.reset()
        teams = {agent: info["team"] for agent, info in infos.items()}
        while env.agents:  # Team 0 attacks the open line, and team 1 the next.
            actions = {a: (observations[a].argmax() + teams[a]) % 4 for a in env.agents}
            observations, rewards, terminated, _, _ = env.step(actions)
    assert rewards == {agent: 1 - 2 * team for agent, team in teams.items()}
    assert all(terminated.values())


def test_a_late_behavior_appears_and_an_idle_agent_says_so(build):
    with closing(corral.envs.make_parallel(build(*TEST_PLAYER, "--late"))) as env:
        env.reset()
        needs = set()
        for _ in range(40):
            *_, infos = env.step({agent: env.action_space(agent).sample() for agent in env.agents})
            needs |= {infos[agent]["needs_action"] for agent in env.agents}
        assert "Late_1" in env.possible_agents
        assert needs == {True, False}


@pytest.mark.parametrize("scene", ["ferry", "signpost"])
def test_a_trained_model_scores_through_the_vector_environment(build, scene, tmp_path):
    run = train(shipped_settings(tmp_path, f"builtin:{scene}", {"max_steps": 40_000}))
    model = corral.load_model(run.folder.path, seed=0)
    totals = 0
    returns = []
    with closing(corral.envs.make_vec(build(*CORRAL, "play", scene), seed=0)) as envs:
        observations, infos = envs.reset(options={"parameters": {"distance": 0.5}})
        while len(returns) < 200:
            assert observations in envs.observation_space
            actions = model.act(observations, infos.get("action_mask"))
            assert actions in envs.action_space
            observations, rewards, terminated, truncated, infos = envs.step(actions)
            ended = terminated | truncated
            totals = totals + rewards
            returns += totals[ended].tolist()
            totals[ended] = 0
            model.reset(ended)
            assert (infos.get("_final_obs", ended) == ended).all()
        assert model.act(envs.single_observation_space.sample()) in envs.single_action_space
    assert np.mean(returns) > 0.7
    with pytest.raises(corral.CorralError, match="takes observations of"):
        model.act([np.zeros(99), np.zeros(1)])


def agents(ids, kind=RowKind.DECISION, team=0):
    """Each observes its own id."""
    zeros = np.zeros(len(ids))
    seen = (np.array([[i, i] for i in ids], np.float32),)
    kinds = np.full(len(ids), kind)
    mask = np.zeros((len(ids), 0), bool)
    steps = AgentSteps(
        Slider.spec,
        agent=np.array(ids),
        kind=kinds,
        observations=seen,
        action_mask=mask,
        reward=zeros,
        group_reward=zeros,
        group=zeros,
    )
    return {Brain("Slider", team): steps}


def test_a_name_stays_with_its_team_whoever_appears_first():
    games = [agents([4], team=1), agents([5, 6]) | agents([7], team=1), agents([8])]
    build = SimpleNamespace(tick=Tick({}, agents([2], team=1) | agents([1]), []))
    build.reset = lambda *_: setattr(build, "tick", Tick({}, games.pop(0), []))
    env = UnityParallelEnv(build)
    teams = [{name: info["team"] for name, info in env.reset()[1].items()} for _ in range(3)]
    assert teams == [
        {"Slider_1": 1},
        {"Slider_0": 0, "Slider_2": 0, "Slider_1": 1},
        {"Slider_0": 0},
    ]
    assert env.possible_agents == ["Slider_0", "Slider_1", "Slider_2"]


@pytest.mark.parametrize("scene", ["ball", "ferry"])
def test_gymnasiums_observation_wrappers_take_the_next_step_mode(scene):
    envs = corral.envs.make_vec(f"builtin:{scene}", seed=0, autoreset_mode="NextStep")
    envs = wrappers.NormalizeObservation(wrappers.FlattenObservation(envs))
    with closing(wrappers.RecordEpisodeStatistics(envs)) as recorded:
        recorded.action_space.seed(0)
        recorded.reset()
        for _ in range(100):
            observations, *_ = recorded.step(recorded.action_space.sample())
            assert observations in recorded.observation_space
        assert recorded.episode_count
    with pytest.raises(corral.CorralError, match="'SameStep' or 'NextStep'"):
        corral.envs.make_vec("builtin:ball", autoreset_mode="Disabled")


@pytest.mark.parametrize("count", [1, 8])
def test_the_next_step_mode_shows_each_ending_and_keeps_whole_returns(build, count):
    """Slider pays 1 for arriving, less a twentieth of the distance at each step."""
    player = build(*SLIDER, "--agents", count)
    with closing(corral.envs.make_vec(player, seed=0, autoreset_mode="NextStep")) as envs:
        before, _ = envs.reset()
        resetting = np.zeros(count, bool)
        owed = np.zeros(count)
        endings = 0
        carried = False
        for _ in range(100):
            push = np.clip((before[:, 1:] - before[:, :1]) / 0.25, -1, 1)
            after, rewards, terminated, truncated, _ = envs.step(push)
            distance = np.abs(after[:, 0] - after[:, 1])
            assert ((after[:, 1] != before[:, 1]) == resetting).all()
            assert (terminated == ~resetting & (distance < 0.13)).all()
            assert not truncated.any()
            assert not rewards[resetting].any()
            # Nothing is owed if the new episode began with no neutral action.
            extra = (rewards - (terminated - 0.05 * distance))[~resetting]
            assert (np.isclose(extra, owed[~resetting], atol=1e-6) | (abs(extra) < 1e-6)).all()
            endings += terminated.sum()
            carried = carried or bool((extra < -1e-6).any())
            owed = np.where(resetting, -0.05 * distance, 0)
            before = after
            resetting = terminated
    assert endings > 10 * count
    assert carried == (count > 1)


def test_an_agent_keeps_its_row_whichever_episode_ends_first():
    ticks = [
        *(Tick(agents([each], RowKind.TERMINATED), {}, []) for each in (9, 8, 7)),
        Tick({}, agents([5, 7, 8], RowKind.DECISION), []),
    ]
    build = SimpleNamespace(tick=Tick({}, agents([7, 8, 9], RowKind.DECISION), []))
    build.step = lambda _actions: setattr(build, "tick", ticks.pop(0))
    slots = AgentSlots(build, None)
    slots.step(Actions(np.zeros((3, 1)), np.zeros((3, 0), int)))
    assert slots.observations()[0][:, 0].tolist() == [7, 8, 5]


def test_a_seed_decides_the_samplers_and_a_closed_environment_says_so():
    uniform = {"sampler_type": "uniform", "sampler_parameters": {"min_value": 1, "max_value": 20}}
    seen = []
    for first_seed in (1, 2):
        envs = corral.envs.make_vec(
            "builtin:ball", seed=first_seed, parameters={"gravity": uniform}
        )
        envs.reset(seed=5)
        seen.append([envs.step(np.ones((envs.num_envs, 2)))[0].tolist() for _ in range(3)])
        with pytest.raises(corral.CorralError, match="is not an action"):
            envs.step(np.ones((2, envs.num_envs)))
        envs.close()
        with pytest.raises(corral.CorralError, match="is closed"):
            envs.reset(seed=1)
    assert seen[0] == seen[1]


def test_a_scene_that_does_not_fit_names_the_interface_that_does(build):
    with pytest.raises(corral.CorralError, match=r"16 agents.*make_vec"):
        corral.envs.make(build(*SLIDER))
    envs = corral.envs.make_vec(build(*TEST_PLAYER))
    with closing(envs), pytest.raises(corral.CorralError, match=r"different times.*make_parallel"):
        envs.step(envs.action_space.sample())


def test_one_of_several_behaviors_can_be_chosen(monkeypatch):
    two = type("Two", (catalog.SCENES["fencing"],), {"names": ("Left", "Right")})
    monkeypatch.setitem(catalog.SCENES, "fencing", two)
    with pytest.raises(corral.CorralError, match=r"'Left', 'Right'.*make_parallel"):
        corral.envs.make_vec("builtin:fencing")
    with closing(corral.envs.make_vec("builtin:fencing", behavior="Right")) as envs:
        observations, _ = envs.reset()
        for _ in range(5):
            observations, rewards, *_ = envs.step(observations.argmax(axis=1))
        assert envs.num_envs == 8
        assert rewards.mean() > 0.7


def test_a_side_channel_speaks_both_ways(build, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/plugins")
    from corral_examples.float_properties import FloatProperties

    heard = []

    class Listening(FloatProperties):
        def receive(self, payload):
            heard.append(super().receive(payload))

    player = build(sys.executable, "-m", "tests.support.echoing_player")
    with closing(corral.envs.make_vec(player, side_channels=[Listening(0, wind=2.5)])) as envs:
        envs.step(envs.action_space.sample())
    assert {"Properties/wind": 2.5} in heard


def test_the_editor_is_waited_for_and_neither_torch_nor_ray_is_imported(commands):
    port = free_port()
    script = (
        f"import sys, corral.envs; env = corral.envs.make_vec(base_port={port}); "
        "env.reset(seed=1); env.step(env.action_space.sample()); env.close(); "
        "assert not {'torch', 'ray'} & sys.modules.keys()"
    )
    started = commands.start(program=python(script))
    started.wait_to_say(f"Listening on port {port}")
    commands.succeed("play", "ball", "--mlagents-port", port)
    assert started.finish() == 0, started.output


def test_a_missing_library_gives_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pettingzoo", None)
    with pytest.raises(corral.CorralError, match=r'Run: pip install "gymnasium.*" "pettingzoo'):
        corral.envs.make_parallel("builtin:ball")
