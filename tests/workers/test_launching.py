import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.processes import (
    IS_WINDOWS,
    is_gone,
    make_build,
    posix_only,
    python,
    wait_until,
    write_script,
)
from trainer_service.config.run import EnvSettings, RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.server.metrics import serving_metrics
from trainer_service.transport.address import Address
from trainer_service.transport.endpoints import AddressUnavailableError
from trainer_service.transport.tokens import TokenVerifier
from workers.envs import log_file
from workers.envs.supervision import Backoff, RestartBudget
from workers.envs.unity import watchdog
from workers.envs.unity.executable import find_executable
from workers.envs.unity.listener import open_port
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
    expected, *_ = [write_script(tmp_path / name, ["true"]) for name in files]
    assert find_executable(given, tmp_path, platform) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("Missing", "no Unity build at"),
        ("Windows.exe", "is for Windows"),
        pytest.param("Locked", "chmod", marks=posix_only("executable bit")),
    ],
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
    env = EnvSettings(env_path=str(make_build(tmp_path, python(""))), env_args=env_args)
    plan = PlayerPlan(env=env, logs=Path("/l"), working_dir=tmp_path, environ={}, **options)
    words = expected.replace("PORT", "--mlagents-port 5").replace("/", os.sep).split()
    program = find_executable(env.env_path, tmp_path)
    assert player_command(plan, number, 5) == [str(program), *words]


def test_the_watchdog_kills_a_frozen_player_and_its_children_when_its_pipe_closes():
    child = "import os, time; print(os.getpid(), flush=True); time.sleep(99)"
    player = python(f"import subprocess; subprocess.call({python(child)!r})")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, watchdog.__file__, *player], **pipes) as process:
        grandchild = psutil.Process(int(process.stdout.readline()))
        family = psutil.Process(process.pid).children(recursive=True)
        assert grandchild in family
        grandchild.parent().suspend()
    assert process.returncode == (1 if IS_WINDOWS else 128 + 9)
    wait_until(lambda: all(is_gone(each.pid) for each in family))


def test_a_crash_is_named(tmp_path):
    crash = "import os; os.kill(os.getpid(), 11)"
    if IS_WINDOWS:
        crash = "import ctypes; ctypes.windll.kernel32.ExitProcess(ctypes.c_uint32(0xC0000005))"
    settings = RunSettings(env_settings={"env_path": str(make_build(tmp_path, python(crash)))})
    process = PlayerProcess(PlayerPlan.of(settings, tmp_path, tmp_path, os.environ), 0, port=1)
    code = "0xC0000005" if IS_WINDOWS else "139"
    assert wait_until(process.exit_reason) == f"exited with code {code} (a segmentation fault)"
    process.kill()


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = Address("127.0.0.1", taken.getsockname()[1])
        with pytest.raises(AddressUnavailableError, match="the port is in use"):
            open_port(address.port)
        metrics = serving_metrics(address, TokenVerifier.for_token("a"), None)
        with pytest.raises(AddressUnavailableError, match="the port is in use"), metrics:
            pass


def test_a_log_whose_writer_does_not_append_is_capped_once(tmp_path, monkeypatch):
    monkeypatch.setattr(log_file, "MAX_BYTES", 1000)
    log = log_file.LogFile(tmp_path / "Player.log")
    with log.path.open("wb", buffering=0) as writer:
        for text in (b"a" * 1001, b"b", b"c"):
            writer.write(text)
            log.trim()
        assert (tmp_path / "Player-earlier.log").read_bytes() == b"a" * 1000
        assert log.path.read_bytes().lstrip(b"\0") == b"bc"
        writer.write(b"d" * 999)
        log.trim()
    assert (tmp_path / "Player-earlier.log").read_bytes() == b"c" + b"d" * 999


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
    build = make_build(
        tmp_path, python("import os; open('seen', 'w').write(os.environ['no_proxy'])")
    )
    if IS_WINDOWS:  # Python keeps its names in upper case, and needs some to start.
        environ = {name.upper(): v for name, v in environ.items()} | {
            "SYSTEMROOT": os.environ["SYSTEMROOT"]
        }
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
