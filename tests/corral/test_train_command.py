"""`corral train` as a user runs it: real processes, Ray, gRPC and signals."""

import json
import os
import re
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.player import read_diary
from tests.support.processes import (
    CORRAL,
    ENDLESS,
    TEST_PLAYER,
    is_free,
    make_build,
    posix_only,
    wait_until,
)
from trainer_service.runs.metadata import find_checkpoints, read_metadata
from workers.scenes.catalog import SCENES, find_config


@pytest.fixture
def endless(tmp_path):
    (tmp_path / "endless.yaml").write_text(ENDLESS)
    return ["train", "endless.yaml", "--seed", "1"]


def wait_for_update(started, client, behavior):
    def has_updated():
        stats = client.stats().behaviors.get(behavior)
        return stats if stats and stats.policy_version > 0 else None

    return started.wait_for(has_updated)


@pytest.mark.long
def test_ray_actors_learn_a_scene_over_unitys_protocol_and_ctrl_c_saves(commands, tmp_path):
    build = make_build(tmp_path / "My Builds", [*CORRAL, "play", "ball"])
    started = commands.start(
        *("train", find_config("ball"), "--env", build.with_suffix(""), "--run-id", "first"),
        *("--num-envs", 2, "--num-workers", 2, "--no-graphics", "--seed", 1),
    )
    with started.client("first") as client:
        wait_for_update(started, client, "Ball")
        started.wait_for(
            lambda: client.stats().behaviors["Ball"].mean_reward > SCENES["ball"].target
        )
    folder = tmp_path / "results/first"
    address = (folder / "run_logs/address").read_text().strip()
    stats = json.loads(commands.run("stats", address, "--json")[1])
    assert (stats["state"], stats["workers"]) == ("training", 2)
    assert stats["behaviors"]["Ball"]["mean_reward"] > 50
    assert re.search(r"ledger +[\d,]+ decisions: .* 0 discarded", commands.run("stats", address)[1])
    actors = commands.find("RolloutActor")
    assert [actor.nice() for actor in actors] == [psutil.Process().nice()] * 2
    pids = {process.pid for process in commands.leftovers()}
    ports = [c.laddr.port for c in psutil.net_connections() if c.pid in pids and not c.raddr]
    assert len(ports) > 3

    started.press_ctrl_c()
    assert started.finish() == 0
    assert not commands.leftovers()
    wait_until(lambda: all(map(is_free, ports)))  # Another test may have been given one since.
    (checkpoint,) = find_checkpoints(folder / "Ball")
    assert read_metadata(checkpoint).step >= stats["behaviors"]["Ball"]["step"]
    assert (folder / "Ball.onnx").exists()
    assert all(line.startswith("[INFO] ") for line in started.output.splitlines()), started.output
    assert re.search(
        r"Ball\. Step: 20000\. Time Elapsed: [\d.]+ s\. Mean Reward: [-\d.]+ Std of Reward: [\d.]+ "
        r"Training\.",
        started.output,
    )


@pytest.mark.long
@posix_only("SIGTERM")
def test_two_runs_share_a_machine_and_leave_nothing_however_they_die(commands, endless, tmp_path):
    make_build(tmp_path, TEST_PLAYER)
    build = "~/Game"
    home = str(tmp_path)
    commands.environ |= {"HOME": home, "NOT_UTF8": os.fsdecode(b"caf\xe9")}
    runs = {
        name: commands.start(*endless, "--env", build, "--run-id", name, "--env-args", "a b;c")
        for name in ("terminated", "killed")
    }
    for name, started in runs.items():
        with started.client(name) as client:
            wait_for_update(started, client, "Early")
            assert client.stats().run_id == name
    metadata = read_diary(tmp_path / "results/killed/run_logs")[0]
    assert (metadata["home"], metadata["arguments"][-1]) == (home, "a b;c")
    ray_folders = {p.info["environ"]["HOME"] for p in commands.leftovers()} - {home}

    runs["terminated"].process.terminate()
    assert runs["terminated"].finish() == 143
    assert (tmp_path / "results/terminated/Early.onnx").exists()

    # The other run lives on, even when its actor does not.
    (actor,) = commands.find("RolloutActor")
    actor.kill()
    with runs["killed"].client("killed") as client:
        runs["killed"].wait_for(lambda: client.stats().behaviors["Early"].ledger.discarded)
        step = client.stats().behaviors["Early"].step
        runs["killed"].wait_for(lambda: client.stats().behaviors["Early"].step > step + 1000)
    assert not psutil.pid_exists(metadata["pid"])

    runs["killed"].process.kill()
    runs["killed"].finish()
    wait_until(lambda: not commands.leftovers(), timeout_s=15)
    assert len(ray_folders) == 2
    assert not any(map(os.path.exists, ray_folders))


def test_ctrl_c_during_start_up_leaves_nothing(commands, endless):
    started = commands.start(*endless, "--env", "builtin:ball")
    started.wait_for(lambda: any("gcs_server" in p.info["name"] for p in commands.leftovers()))
    started.press_ctrl_c()
    assert started.finish() == 0
    assert "Traceback" not in started.output
    assert not commands.leftovers()


def test_ctrl_c_saves_and_exits_0_even_if_it_kills_the_reader_of_the_output(
    commands, endless, tmp_path
):
    commands.environ.pop("PYTHONUNBUFFERED", None)
    arguments = *endless, "--env", "builtin:ball", "--num-workers", 0
    started = commands.start(*arguments, stdout=subprocess.PIPE)
    with started.process.stdout as lines:
        assert any(b"Step: 1000." in line for line in lines)
    started.press_ctrl_c()
    assert (started.finish(), started.output) == (0, "")
    assert (tmp_path / "results/ppo/Ball.onnx").exists()


def test_the_editor_is_waited_for_and_stopping_play_saves(commands, endless, tmp_path):
    if not is_free(5004):
        pytest.skip("the Editor's port is in use")
    started = commands.start(*endless, "--num-workers", 0, "--timeout-wait", 0.1)
    started.wait_for(lambda: "Listening on port 5004. Press Play" in started.output)
    with started.client("ppo") as client:
        assert client.stats().state == "waiting"
        crashing = commands.start("play", "ferry")
        wait_for_update(started, client, "Ferry")
        crashing.process.kill()
        started.wait_for(lambda: "has probably crashed" in started.output)
        started.wait_for(lambda: not client.workers()[0].players[0].connected)
        reopened = commands.start("play", "ferry")
        started.wait_for(lambda: client.workers()[0].players[0].connected)
        assert client.stats().behaviors["Ferry"].ledger.discarded
    reopened.press_ctrl_c()
    assert (reopened.finish(), started.finish()) == (0, 0)
    assert "The Editor has left Play mode" in started.output
    assert (tmp_path / "results/ppo/Ferry.onnx").exists()


@posix_only("pseudo-terminal")
def test_a_terminal_gets_a_progress_bar(commands, tmp_path):
    (tmp_path / "short.yaml").write_text(ENDLESS.replace("1e9", "20000"))
    commands.environ |= {"TERM": "xterm", "COLUMNS": "100"}
    screen, terminal = os.openpty()
    arguments = "train", "short.yaml", "--env", "builtin:ball", "--num-workers", 0
    started = commands.start(*arguments, stdout=terminal, stderr=terminal)
    os.close(terminal)
    shown = b""
    with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as file:
        while chunk := file.read(65536):
            shown += chunk
    assert started.finish() == 0
    assert re.search(r"step [\d,]+  [\d,]+/s  \d:\d\d:\d\d left  reward", shown.decode())


@pytest.mark.long
def test_a_run_contacts_nothing_outside_the_machine(commands, tmp_path):
    # In a network namespace with only loopback, so that even a failure sends nothing anywhere.
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    trace = tmp_path / "trace"
    traced = ["strace", "-f", "--seccomp-bpf", "-e", "connect,sendto,sendmmsg", "-o", trace]
    if not shutil.which("unshare") or subprocess.call([*isolated, *traced, "true"]) != 0:
        pytest.skip("this needs strace, ip and the right to make a network namespace")
    (tmp_path / "short.yaml").write_text(ENDLESS.replace("1e9", "30000"))
    del commands.environ["ORT_DISABLE_TELEMETRY"]
    commands.environ["HOME"] = str(home := tmp_path / "home")
    home.mkdir()
    code, output = commands.run(
        "train", "short.yaml", "--env", "builtin:ball", prefix=[*isolated, *traced]
    )
    assert code == 0, output
    peers = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"(.*?)"', trace.read_text()))
    assert {peer.removeprefix("::ffff:") for peer in peers} - {"::1"} == {"127.0.0.1"}
    assert not list(home.iterdir()), "neither Ray's token nor a telemetry id is left at home"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train typo.yaml", "typo.yaml:1: behaviours: unknown key"),
        ("train missing.yaml", "Cannot read the configuration missing.yaml"),
        ("train --env Missing.x86_64", "no Unity build at"),
        ("train --env builtin:chess", "no built-in scene 'chess'"),
        ("train --env gym:CartPoll-v1", "Did you mean: `CartPole`"),
        ("train --env Game --base-port {busy}", "the port is in use"),
        ("train --env Game --listen 127.0.0.1:{busy}", "the port is in use"),
        ("train --env Game --listen 7600", "not an address"),
        ("train --env Game --run-id taken", "already exists"),
        ("train --env Game --run-id taken --force --initialize-from taken", "this very run"),
        ("train --env Game --run-id taken --force --num-workers 2", "each worker needs a player"),
        ("train --env Game --run-id taken --force --torch-device gpu", "Cannot use the torch"),
        ("train init.yaml --env Game --run-id taken --force", "this very run"),
        ("train --env Game --resume", "no run to resume"),
        (
            "train other.yaml --env Game --run-id taken --force --num-workers 0",
            "has a behavior named 'Early'",
        ),
        ("stats 127.0.0.1:{closed}", "No corral run answers"),
        ("play ball --mlagents-port {closed}", "No trainer answers"),
    ],
)
def test_a_mistake_gets_one_clear_message(commands, tmp_path, line, message):
    make_build(tmp_path, TEST_PLAYER)
    (tmp_path / "typo.yaml").write_text("behaviours: {}")
    (tmp_path / "init.yaml").write_text("default_settings: {init_path: results/taken/Early}")
    (tmp_path / "other.yaml").write_text("behaviors: {Other: {}}")
    (tmp_path / "results/taken/run_logs").mkdir(parents=True)
    (model := tmp_path / "results/taken/Early.onnx").touch()
    with socket.create_server(("127.0.0.1", 0)) as busy, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        ports = {"busy": busy.getsockname()[1], "closed": closed.getsockname()[1]}
        code, output = commands.run(*line.format(**ports).split())
    (error,) = [line for line in output.splitlines() if not line.startswith("[INFO]")]
    assert (code, error[:7]) == (1, "Error: ")
    assert message in error
    assert model.exists()
    assert not commands.leftovers()


OWN_ENVIRONMENT = """
import os, pathlib
import gymnasium, numpy as np
from gymnasium import spaces

class Dial(gymnasium.Env):
    observation_space = spaces.Dict(side=spaces.Discrete(2), eye=spaces.Box(0, 255, (20, 20), "u1"))
    action_space = spaces.Box(10, 20, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = {"side": self.np_random.integers(2), "eye": np.zeros((20, 20), "u1")}
        return self.seen, {}

    def step(self, action):
        assert str(pathlib.Path.home()) == pathlib.Path("home.txt").read_text()
        return self.seen, -abs(float(action[0]) - (12, 18)[self.seen["side"]]), True, False, {}

gymnasium.register("Dial-v0", Dial, disable_env_checker=True)
"""


def test_a_users_own_gymnasium_module_trains_on_ray_in_their_folder(commands):
    (commands.folder / "dial.py").write_text(OWN_ENVIRONMENT)
    (commands.folder / "home.txt").write_text(str(Path.home()))
    (commands.folder / "dial.yaml").write_text(
        "behaviors: {Dial-v0: {max_steps: 8000, network_settings: {hidden_units: 16},"
        " hyperparameters: {batch_size: 128, buffer_size: 256, learning_rate: 0.01}}}"
    )
    flags = ["--env", "gym:dial:Dial-v0", "--num-areas", 16, "--seed", 1]
    code, output = commands.run("train", "dial.yaml", *flags)
    assert code == 0, output
    assert float(re.search(r"mean reward (\S+) \(95%", output)[1]) > -1.5, "chance earns -3"
    assert (commands.folder / "results/ppo/Dial-v0.onnx").exists()
