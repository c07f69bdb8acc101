"""Workers, Ray, the learner and the disk failing under a real `corral`."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.diaries import count_decisions, lives
from tests.support.processes import (
    ENDLESS,
    IS_WINDOWS,
    TEST_PLAYER,
    free_port,
    is_gone,
    make_build,
    posix_only,
    wait_until,
)
from trainer_service.runs.checkpoint import read_newest
from trainer_service.runs.metadata import find_checkpoints, read_metadata

pytestmark = pytest.mark.many_commands

BALL = "train", "endless.yaml", "--env", "builtin:ball", "--num-workers", 0


@pytest.fixture(autouse=True)
def _files(tmp_path):
    (tmp_path / "endless.yaml").write_text(ENDLESS)
    make_build(tmp_path, TEST_PLAYER)


def wait_for_steps(started, client, behavior, more=1000):
    def step():
        return getattr(client.stats().behaviors.get(behavior), "step", 0)

    before = step()
    started.wait_for(lambda: step() > before + more)


def patched(code):
    """A `corral` in which some of ours or Python's has been replaced."""
    return [sys.executable, "-c", f"{code}\nfrom corral.__main__ import main\nmain()"]


@pytest.mark.parametrize(
    ("workers", "faults"),
    [
        (
            1,
            [
                ("RolloutActor", "terminate"),
                ("RolloutActor", "suspend"),
                (f"raylet{os.sep}raylet", "kill"),
            ],
        ),
        (0, [("workers.pool.host", "kill"), ("workers.pool.host", "suspend")]),
    ],
    ids=["on Ray", "without Ray"],
)
@pytest.mark.long
def test_a_lost_worker_is_replaced_and_orphans_no_player(commands, tmp_path, workers, faults):
    flags = "--env", "Game", "--num-workers", workers, "--timeout-wait", 15
    started = commands.start("train", "endless.yaml", *flags, "--env-args", "--slow", 0)
    logs = tmp_path / "results/ppo/run_logs"
    with started.client("ppo") as client:
        for name, fault in faults:
            wait_for_steps(started, client, "Early", 700)
            player = lives(logs)[-1]
            (victim,) = commands.find(name)
            getattr(victim, fault)()
            started.wait_for(lambda player=player: lives(logs)[-1] != player)
            wait_until(lambda pids=(player, victim.pid): all(map(is_gone, pids)))
        wait_for_steps(started, client, "Early", 100)
        client.stop()
    assert started.finish() == 0
    assert "It will be replaced" in started.output
    wait_until(lambda: not commands.leftovers(), timeout_s=15)


def test_a_worker_and_its_player_outlive_a_killed_learner(commands, tmp_path):
    line = "learner", "endless.yaml", "--auto-resume", "--checkpoint-seconds", 1
    learner = commands.start(*line, "--listen", "0.0.0.0:0")
    address = learner.address("ppo")
    worker = commands.start("worker", "--learner", address, "--env", "Game", "--log-dir", ".")
    folder = tmp_path / "results/ppo/Early"
    learner.wait_for(lambda: len(find_checkpoints(folder)) >= 2)
    assert "is still running" in commands.run(*line)[1]
    learner.process.kill()
    worker.wait_to_say("Holding the players")
    saved = read_newest(folder).metadata

    resumed = commands.start(*line, "--listen", "0.0.0.0:0")
    resumed.wait_to_say(f"Resuming Early from step {saved.step}")
    with resumed.client("ppo") as client:
        resumed.wait_for(lambda: client.stats().behaviors)
        wait_for_steps(resumed, client, "Early")
        client.stop()
    assert (resumed.finish(), worker.finish(), len(lives(tmp_path))) == (0, 0, 1)
    ledger = json.loads(commands.succeed("stats", "results/ppo", "--json"))["behaviors"]["Early"][
        "ledger"
    ]
    assert ledger["decisions"] == count_decisions(tmp_path)
    assert ledger["discarded"]["not_in_checkpoint"] >= saved.ledger.buffered


def test_a_worker_does_not_rejoin_another_run_at_the_same_address(commands):
    commands.environ["CORRAL_TOKEN"] = "one token for both runs"
    listen = "--listen", f"127.0.0.1:{free_port()}"
    first = commands.start("learner", "endless.yaml", *listen)
    worker = commands.start("worker", "--learner", listen[1], "--env", "builtin:ball")
    first.wait_to_say("Connected to Ball")
    first.process.kill()
    first.finish()
    commands.start("learner", "endless.yaml", *listen, "--run-id", "other")
    assert worker.finish() == 1
    assert "Its run was 'ppo', and this is 'other'" in worker.output


def test_a_checkpoint_is_taken_when_a_workers_editor_leaves(commands, tmp_path):
    learner = commands.start("learner", "endless.yaml")
    port = free_port()
    worker = commands.start("worker", "--learner", learner.address("ppo"), "--base-port", port)
    worker.wait_to_say("Listening on port")
    editor = commands.start("play", "ball", "--mlagents-port", port)
    learner.wait_to_say("Step: 1000")
    editor.press_ctrl_c()
    learner.wait_for((tmp_path / "results/ppo/Ball.onnx").exists)


KILLED_IN_ITS_SECOND_SAVE = """
import glob, os
fsync = os.fsync
def die_halfway(descriptor):
    if glob.glob("results/*/*/*.safetensors") and glob.glob("results/*/*/.*.safetensors.partial"):
        os.ftruncate(descriptor, 1000)
        os.kill(os.getpid(), 9)
    fsync(descriptor)
os.fsync = die_halfway
"""


def test_a_kill_in_the_middle_of_a_save_leaves_the_previous_checkpoint(commands, tmp_path):
    program = patched(KILLED_IN_ITS_SECOND_SAVE)
    assert commands.run(*BALL, "--checkpoint-seconds", 0.2, program=program)[0] == (
        9 if IS_WINDOWS else -9
    )
    (intact,) = find_checkpoints(folder := tmp_path / "results/ppo/Ball")
    (half,) = folder.glob(".*.partial")
    resumed = commands.start(*BALL, "--resume")
    resumed.wait_to_say(f"Resuming Ball from step {read_metadata(intact).step}")
    assert not half.exists()


@pytest.mark.long
def test_a_full_disk_ends_nothing_and_the_last_save_waits_for_room(commands, tmp_path):
    (tmp_path / "results").mkdir()
    mount = 'mount -t tmpfs -o size=2m none results && exec "$@"'
    small_disk = ["unshare", "-rm", "sh", "-c", mount, "sh"]
    if (
        not shutil.which("unshare")
        or subprocess.call(["env", *small_disk, "true"], cwd=tmp_path) != 0
    ):
        pytest.skip("this needs the right to make a mount namespace")
    (tmp_path / "endless.yaml").write_text(ENDLESS.replace("1e9", "40000"))
    address = f"127.0.0.1:{free_port()}"
    flags = "--checkpoint-seconds", 0.2, "--listen", address
    started = commands.start(*BALL, *flags, prefix=small_disk)
    started.wait_to_say("Exported")
    results = Path(f"/proc/{started.process.pid}/root{tmp_path}/results")
    filling = subprocess.Popen(
        ["sh", "-c", 'while :; do cat /dev/zero >> "$0"; sleep 0.01; done', results / "filler"],
        stderr=subprocess.DEVNULL,
        env=commands.environ,
    )
    started.wait_to_say("No space left on device. Training goes on")
    started.wait_to_say("The run waits to try again")
    assert commands.succeed("pull", address) == "Ball.onnx\n"
    assert read_newest(results / "ppo/Ball").metadata.step < 40_000
    filling.kill()
    filling.wait()
    (results / "filler").unlink()
    assert started.finish() == 0, started.output
    assert "Ball-400" in started.output.rpartition("Exported results/ppo/Ball/")[2]


@pytest.mark.parametrize(
    ("method", "fault", "error"),
    [
        ("algorithms.ppo.PPO.update", "sys.exit(3)", "SystemExit(3)"),
        ("buffers.rollout_buffer.RolloutBuffer.add", "1 / 0", "ZeroDivisionError"),
        ("server.rollout.encode_response", "1 / 0", "ZeroDivisionError"),
    ],
)
def test_an_exception_in_any_learner_thread_saves_and_fails_the_run(
    commands, tmp_path, method, fault, error
):
    code = f"""
import itertools, sys, trainer_service.server.rollout
calls, real = itertools.count(), trainer_service.{method}
trainer_service.{method} = lambda *a: {fault} if next(calls) == 150 else real(*a)
"""
    exit_code, output = commands.run(*BALL, program=patched(code))
    assert (exit_code, error in output) == (1, True), output
    assert read_newest(tmp_path / "results/ppo/Ball").metadata.policy_version > 0
    assert not commands.leftovers()


ELSEWHERE = """
import socket, trainer_service.runs.lease as lease
socket.gethostname, lease.SILENCE_S = lambda: "elsewhere", 4
"""


@posix_only("way to delete a lock that a suspended process holds")
def test_another_host_is_refused_while_a_run_lives_and_takes_over_once_it_is_silent(
    commands, tmp_path
):
    first = commands.start(*BALL, "--checkpoint-seconds", 0.5)
    first.wait_to_say("Exported")
    code, output = commands.run(*BALL, "--force", program=patched(ELSEWHERE))
    assert (code, f"is still running, on {socket.gethostname()}" in output) == (1, True), output

    (learner := psutil.Process(first.process.pid)).suspend()  # It keeps its lock, as over NFS.
    second = commands.start(
        *BALL, "--resume", "--checkpoint-seconds", 600, program=patched(ELSEWHERE)
    )
    second.wait_to_say("Resuming Ball")
    second.wait_to_say("The learner is at")
    before = find_checkpoints(tmp_path / "results/ppo/Ball")
    learner.resume()
    assert (first.finish(), "taken the run over" in first.output) == (1, True), first.output
    # A save that the signal interrupted may still finish.
    assert len(set(find_checkpoints(tmp_path / "results/ppo/Ball")) - set(before)) <= 1
    assert "Stopped Ball" in commands.succeed("stop", "results/ppo")


@pytest.mark.long
def test_an_environment_that_hangs_at_its_start_ends_the_run(commands, tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import time, gymnasium.envs.classic_control as c\n"
        "c.CartPoleEnv.reset = lambda *_, **__: time.sleep(600)"
    )
    flags = "--env", "gym:stuck:CartPole-v1", "--num-workers", 0, "--timeout-wait", 1
    code, output = commands.run("train", "endless.yaml", *flags)
    assert (code, "hung before its first step" in output) == (1, True), output


@posix_only("SIGTERM")
def test_a_worker_waits_for_a_learner_that_was_pre_empted(commands, tmp_path):
    line = "learner", "endless.yaml", "--auto-resume", "--listen", f"127.0.0.1:{free_port()}"
    learner = commands.start(*line)
    worker = commands.start("worker", "--learner", line[-1], "--env", "builtin:ball")
    learner.wait_to_say("Step: 1000")
    learner.process.terminate()
    assert learner.finish() == 143
    resumed = commands.start(*line)
    worker.wait_to_say("connected again")
    resumed.press_ctrl_c()
    assert (resumed.finish(), worker.finish()) == (0, 0)


@pytest.mark.parametrize(
    ("workers", "victim"),
    [(0, "workers.pool.host"), pytest.param(1, "RolloutActor", marks=pytest.mark.long)],
)
def test_a_restart_limit_outlives_the_worker(commands, tmp_path, workers, victim):
    flags = "--env", "Game", "--num-workers", workers, "--max-lifetime-restarts", 1
    started = commands.start("train", "endless.yaml", *flags, "--env-args", "--slow", 0)
    logs = tmp_path / "results/ppo/run_logs"
    client = started.client("ppo")
    for target in ("player", "worker", "player"):
        wait_for_steps(started, client, "Early", 700)  # over a second, which is a heartbeat
        count = len(lives(logs))
        (psutil.Process(lives(logs)[-1]) if target == "player" else commands.find(victim)[0]).kill()
        wait_until(lambda n=count: len(lives(logs)) > n or started.process.poll() is not None)
    assert (started.finish(), len(lives(logs))) == (1, 3)
    assert "--max-lifetime-restarts allows 1" in started.output
