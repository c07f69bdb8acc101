import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.processes import is_gone, make_build, wait_until
from trainer_service.config.run import EnvSettings, RunSettings
from trainer_service.core.errors import CorralError
from workers.envs.supervision import Backoff, RestartBudget
from workers.envs.unity import watchdog
from workers.envs.unity.executable import find_executable
from workers.envs.unity.process import PlayerProcess, player_command, proxy_advice
from workers.plan import PlayerPlan

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("platform", "given", "files"),
    [
        ("linux", "Game", ["Game.x86_64", "Game.x86"]),
        ("linux", " Game.exe ", ["Game.x86"]),
        ("linux", "my.app.v1.2/Game", ["my.app.v1.2/Game"]),
        ("darwin", "Game.x86_64", ["Game.app/Contents/MacOS/Game", "Game.app/Contents/MacOS/A"]),
        ("darwin", "G[1].app/", ["G[1].app/Contents/MacOS/Other", "G[1].app/Contents/MacOS/.DS"]),
        ("win32", "Game", ["Game.exe", "Game/Other.exe"]),
        ("win32", "Game", ["Game/Zoo.exe", "Game/UnityCrashHandler64.exe"]),
    ],
)
def test_a_build_is_found_as_mlagents_finds_it(tmp_path, platform, given, files):
    expected, *_ = [make_build(tmp_path, ["true"], name) for name in files]
    assert find_executable(given, tmp_path, platform) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [("Missing", "no Unity build at"), ("Windows.exe", "is for Windows"), ("Locked", "chmod")],
)
def test_an_unusable_build_is_explained(tmp_path, given, message):
    (tmp_path / "Windows.exe").touch()
    (tmp_path / "Locked.x86_64").touch()
    with pytest.raises(CorralError, match=message):
        find_executable(given, tmp_path, "linux")


@pytest.mark.parametrize(
    ("options", "env_args", "number", "expected"),
    [
        ({"no_graphics": True}, ["x"], 0, "-nographics -batchmode PORT -logFile /l/Player-0.log x"),
        ({"no_graphics_monitor": True}, ["-LOGFILE", "-"], 0, "PORT -LOGFILE -"),
        (
            {"no_graphics_monitor": True},
            [],
            3,
            "-nographics -batchmode PORT -logFile /l/Player-3.log",
        ),
    ],
)
def test_a_player_gets_mlagents_arguments(tmp_path, options, env_args, number, expected):
    env = EnvSettings(env_path=str(make_build(tmp_path, ["true"])), env_args=env_args)
    plan = PlayerPlan(env=env, logs=Path("/l"), working_dir=tmp_path, environ={}, **options)
    words = expected.replace("PORT", "--mlagents-port 5").split()
    assert player_command(plan, number, 5) == [env.env_path, *words]


def test_the_watchdog_kills_a_frozen_player_and_its_children_when_its_pipe_closes():
    command = [sys.executable, watchdog.__file__, "sh", "-c", "sleep 100 & kill -STOP $$"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        descendants = psutil.Process(process.pid).children
        wait_until(lambda: [p for p in descendants() if p.status() == psutil.STATUS_STOPPED])
        family = descendants(recursive=True)
    assert (len(family), process.returncode) == (2, 128 + 9)
    wait_until(lambda: all(is_gone(each.pid) for each in family))


def test_restarts_are_limited_by_rate_and_in_all():
    budget = RestartBudget(EnvSettings(max_lifetime_restarts=2, restarts_rate_limit_period_s=10))
    assert [budget.try_consume(now_s) for now_s in (0, 9, 10, 99)] == [
        None,
        "--restarts-rate-limit-n allows 1 in 10 s",
        None,
        "--max-lifetime-restarts allows 2",
    ]
    for flags in ({}, {"max_lifetime_restarts": -1, "restarts_rate_limit_n": -1}):
        unlimited = RestartBudget(EnvSettings(**flags))
        assert not any(unlimited.try_consume(0) for _ in range(50))


def test_the_pause_before_a_restart_doubles_until_a_life_has_settled():
    backoff = Backoff()
    pauses = [backoff.next_delay_s(uptime_s) for uptime_s in [1] * 9 + [60, 1]]
    assert pauses == [0, 0.5, 1, 2, 4, 8, 16, 30, 30, 0, 0.5]


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, "localhost"),
        ({"no_proxy": "a.test, localhost"}, "a.test, localhost,localhost"),
        ({"NO_PROXY": "a.test"}, "a.test,localhost"),
    ],
)
def test_a_launched_player_bypasses_a_proxy(tmp_path, environ, expected):
    build = make_build(tmp_path, ["/bin/sh", "-c", 'printf %s "$no_proxy" > seen'])
    settings = RunSettings(env_settings={"env_path": str(build)})
    process = PlayerProcess(PlayerPlan.of(settings, tmp_path, tmp_path, environ), 0, port=1)
    wait_until(process.exit_reason)
    process.kill()
    assert (tmp_path / "seen").read_text() == expected


def test_an_editor_is_told_of_a_proxy_only_if_there_is_one():
    advice = proxy_advice({"http_proxy": "http://127.0.0.1:9"})
    assert "http_proxy is set" in advice
    assert "no_proxy" in advice
    assert not proxy_advice({"http_proxy": "", "no_proxy": "a.test"})
