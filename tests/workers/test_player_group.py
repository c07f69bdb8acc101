"""Training, the commands without a learner and `corral.envs` all treat a player in one way."""

import json
import os
from contextlib import closing
from pathlib import Path

import psutil
import pytest

import corral.envs
from corral.runtime.playing import running_players
from tests.support.diaries import numbered
from tests.support.in_process import run_settings, running
from tests.support.player import read_diary
from tests.support.processes import CORRAL, free_port, make_build, wait_until
from trainer_service.transport.tokens import TOKEN_VARIABLE
from workers.envs import log_file
from workers.envs.environment import PlayerLostError
from workers.evaluation.survey import Survey
from workers.plan import PlayerPlan

UNIFORM = {"sampler_type": "uniform", "sampler_parameters": {"min_value": 0, "max_value": 2}}
PARAMETERS = {"mass": 3, "size": UNIFORM}


def start_of_player(logs):
    """Return the seed and the parameters that a numbered player was started with."""
    greeting, first_reply = read_diary(logs)[:2]
    return greeting["seed"], first_reply["parameters"]


def log_folder_of_player():
    """Find the temporary log folder of the one player that this process has launched."""
    for process in psutil.Process().children(recursive=True):
        words = process.cmdline()
        if "-logFile" in words:
            return Path(words[words.index("-logFile") + 1]).parent
    raise AssertionError("No player is running.")


def play_randomly(players, ticks):
    survey = Survey(seed=0)
    assert players.play_until(lambda: survey.ticks >= ticks, survey.step)


def step_randomly(env):
    if not env.agents:
        env.reset()
    env.step({agent: env.action_space(agent).sample() for agent in env.agents})


def test_one_seed_starts_the_same_scene_everywhere(tmp_path):
    settings = numbered(tmp_path, env={"seed": 7}, environment_parameters=PARAMETERS)
    with running(settings) as run:
        run.wait_for(lambda: len(read_diary(run.folder.logs)) >= 2)
    in_training = start_of_player(run.folder.logs)
    assert in_training[1].keys() == PARAMETERS.keys()

    with running_players(settings, os.environ) as players:
        play_randomly(players, ticks=1)
        assert start_of_player(players.group.plan.logs) == in_training

    build = settings.env_settings.env_path
    with closing(corral.envs.make_parallel(build, seed=7, parameters=PARAMETERS)):
        assert start_of_player(log_folder_of_player()) == in_training


def is_capped(logs):
    return (logs / "Player-0-earlier.log").exists()


def test_logs_are_capped_without_a_learner(tmp_path, monkeypatch):
    monkeypatch.setattr(log_file, "MAX_BYTES", 1 << 20)
    settings = numbered(tmp_path, "--flood", "--slow", 0)
    survey = Survey(seed=0)
    with running_players(settings, os.environ) as players:
        logs = players.group.plan.logs
        players.play_until(lambda: is_capped(logs) or survey.ticks > 500, survey.step)
        assert is_capped(logs)


def test_logs_are_capped_in_a_python_environment(tmp_path, monkeypatch):
    monkeypatch.setattr(log_file, "MAX_BYTES", 1 << 20)
    build = numbered(tmp_path).env_settings.env_path
    with closing(corral.envs.make_parallel(build, env_args=["--flood", "--slow", 0])) as env:
        logs = log_folder_of_player()
        for _ in range(500):
            step_randomly(env)
            if is_capped(logs):
                break
        assert is_capped(logs)


def test_a_camera_without_graphics_is_mentioned_once_without_a_learner(tmp_path, caplog, capsys):
    caplog.set_level("INFO")
    build = make_build(tmp_path, [*CORRAL, "play", "orchard"])
    headless = {"no_graphics": True}
    settings = run_settings(tmp_path, {"env_path": str(build)}, engine_settings=headless)
    with running_players(settings, os.environ) as players:
        play_randomly(players, ticks=3)
    assert caplog.text.count("sees nothing under --no-graphics") == 1

    with closing(corral.envs.make_parallel(build, **headless)) as env:
        step_randomly(env)
    assert capsys.readouterr().err.count("sees nothing under --no-graphics") == 1


def test_no_player_gets_the_runs_token(tmp_path):
    environ = {TOKEN_VARIABLE: "secret", "DISPLAY": ":1"}
    plan = PlayerPlan.of(run_settings(tmp_path), tmp_path, tmp_path, environ)
    assert json.loads(plan.to_json())["environ"] == {"DISPLAY": ":1"}


@pytest.fixture
def editor_settings(tmp_path):
    env = {"env_path": None, "base_port": free_port()}
    return run_settings(tmp_path, env, {"max_steps": 10**9})


def press_play(commands, settings):
    return commands.start("play", "ferry", "--mlagents-port", settings.env_settings.base_port)


def test_a_killed_editor_is_an_error_without_a_learner(commands, editor_settings):
    with running_players(editor_settings, {}) as players:
        editor = press_play(commands, editor_settings)
        play_randomly(players, ticks=3)
        editor.process.kill()
        with pytest.raises(PlayerLostError, match="has probably crashed"):
            play_randomly(players, ticks=10**9)


@pytest.mark.long
def test_a_paused_editor_is_waited_for_until_it_is_killed(commands, editor_settings, caplog):
    caplog.set_level("INFO")
    with running(editor_settings) as run:
        run.wait_for(lambda: "Listening on port" in caplog.text)
        editor = psutil.Process(press_play(commands, editor_settings).process.pid)
        run.wait_for(lambda: run.behavior("Ferry") and run.behavior("Ferry").step)
        family = [editor, *editor.children(recursive=True)]
        for process in family:
            process.suspend()
        run.wait_for(lambda: "The Editor has gone quiet" in caplog.text)
        assert "crashed" not in caplog.text
        for process in reversed(family):
            process.kill()
        wait_until(lambda: "has probably crashed. Waiting for the next Play" in caplog.text)
        assert not run.learner.outcome.is_over.is_set()
