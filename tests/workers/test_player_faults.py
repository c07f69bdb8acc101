"""Players that crash, freeze, leak, flood or talk nonsense, as real processes."""

import grpc
import numpy as np
import psutil
import pytest
import safetensors.numpy

from tests.support.diaries import count_decisions, decisions, lives, numbered, trained_steps
from tests.support.in_process import run_settings, running, train
from tests.support.player import read_diary
from tests.support.processes import (
    BUILD_SUFFIX,
    CORRAL,
    IS_WINDOWS,
    START_S,
    free_port,
    is_free,
    is_gone,
    make_build,
    python,
)
from trainer_service.messages.generated.exchange_pb2 import Message
from trainer_service.messages.unity import closing_message
from trainer_service.runs.metadata import find_checkpoints
from trainer_service.transport.address import Address
from trainer_service.transport.endpoints import (
    UNITY_EXCHANGE,
    LearnerEndpoint,
    exchange_stub,
    open_channel,
)
from workers.envs import log_file

ENDLESS = {"max_steps": 10**9}
KILLED = f"exited with code {'0xC0000017' if IS_WINDOWS else 137} (it was killed"


@pytest.mark.parametrize(
    ("fault", "message"), [([], KILLED), (["--freeze"], f"sent nothing for {START_S} s")]
)
def test_a_lost_player_alone_is_restarted_with_a_new_seed(
    tmp_path, trained, caplog, fault, message
):
    arguments = "--crash-at", 50, "--faulty", 0, "--slow", 1, "--together", 2, *fault
    sections = {"behavior": ENDLESS, "environment_parameters": {"a": 1}}
    settings = numbered(tmp_path, *arguments, env={"timeout_wait": START_S}, **sections)
    with running(settings, workers=[(0, 1)]) as run:
        logs = run.folder.logs
        run.wait_for((logs / "died").exists)
        before = count_decisions(logs, [1])
        run.wait_for(lambda: len(lives(logs)) == 2)
        assert count_decisions(logs, [1]) > before, "the other kept stepping"
        run.wait_for(lambda: count_decisions(logs) > 1500)
        assert not psutil.pid_exists(lives(logs)[0])
    assert run.learner.outcome.error is None
    assert len(lives(logs, 1)) == 1
    assert message in caplog.text
    diary = read_diary(logs)
    assert len({entry["seed"] for entry in diary if "seed" in entry}) == 2
    assert sum("parameters" in entry for entry in diary) == 2
    assert trained_steps(trained["Early"]), "no step straddles the crash"
    assert 3 <= run.behavior("Early").ledger.discarded["reset_or_crash"] <= 5
    assert "NullReferenceException" in (logs / "Player-0-prev-1.log").read_text()


def test_a_player_that_has_stepped_is_restarted_for_ever_and_ever_more_slowly(tmp_path, caplog):
    settings = numbered(tmp_path, "--crash-at", 4, "--every-life")
    with running(settings) as run:
        run.wait_for(lambda: "Restarting a player in 0.5 s" in caplog.text)
        build = tmp_path / f"Game{BUILD_SUFFIX}"
        build.rename(tmp_path / "away")
        run.wait_for(lambda: "Player 0 cannot start. There is no Unity build" in caplog.text)
        (tmp_path / "away").rename(build)
        count = len(lives(run.folder.logs))
        run.wait_for(lambda: len(lives(run.folder.logs)) > count)
    assert "Restarting a player in 1 s" in caplog.text
    assert run.behavior("Early").episodes == 0, "an episode that was cut has no return"


@pytest.mark.parametrize(
    ("arguments", "env", "messages"),
    [
        (
            ["--crash-at", 0],
            {},
            [KILLED, "first step. Likely causes", "NullReferenceException"],
        ),
        (["--crash-at", 1], {}, [KILLED, "NullReferenceException"]),
        (["--crash-at", 9, "--every-life"], {"restarts_rate_limit_n": 1}, ["allows 1 in 60 s"]),
        (["--crash-at", 9], {"max_lifetime_restarts": 0}, ["--max-lifetime-restarts allows 0"]),
        (["--misshape-at", 1], {}, ["one of its readings has 1 floats"]),
    ],
)
def test_a_hopeless_player_ends_the_run_with_the_cause(tmp_path, arguments, env, messages):
    error = str(train(numbered(tmp_path, *arguments, env=env)).learner.outcome.error)
    assert all(message in error for message in messages), error


def test_a_build_that_cannot_run_or_never_connects_is_explained(tmp_path):
    def error_with(build, timeout_wait):
        env = {"env_path": str(build), "timeout_wait": timeout_wait}
        return str(train(run_settings(tmp_path, env)).learner.outcome.error)

    silent = make_build(
        tmp_path, python("import time; print('Main menu', flush=True); time.sleep(99)")
    )
    error = error_with(silent, timeout_wait=0.4 * START_S)
    assert all(text in error for text in ("Behavior Type is Default", "Main menu")), error
    silent.write_bytes(b"\xcf\xfa\xed\xfe a program for macOS")
    error = error_with(silent, timeout_wait=60)
    assert all(
        text in error
        for text in ("another system", "WinError 193" if IS_WINDOWS else "Exec format error")
    ), error


@pytest.mark.parametrize("no_graphics", [True, False])
def test_a_camera_without_graphics_is_mentioned(tmp_path, caplog, no_graphics):
    caplog.set_level("INFO")
    env = {"env_path": str(make_build(tmp_path, [*CORRAL, "play", "orchard"]))}
    engine = {"no_graphics": no_graphics}
    train(run_settings(tmp_path, env, {"max_steps": 1}, engine_settings=engine))
    assert ("sees nothing under --no-graphics" in caplog.text) == no_graphics


def test_a_player_that_outgrows_its_memory_is_recycled_whatever_the_restart_limits(
    tmp_path, caplog
):
    env = {"max_player_memory": "250MB", "max_lifetime_restarts": 0}
    with running(numbered(tmp_path, "--leak-at", 20, env=env, behavior=ENDLESS)) as run:
        run.wait_for(lambda: len(lives(run.folder.logs)) == 2)
        assert not psutil.pid_exists(lives(run.folder.logs)[0])
    assert "past --max-player-memory of 250 MB" in caplog.text


def test_a_flood_of_logs_is_capped_and_its_end_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(log_file, "MAX_BYTES", 1 << 20)
    with running(numbered(tmp_path, "--flood", "--slow", 0, behavior=ENDLESS)) as run:
        logs = run.folder.logs
        run.wait_for(lambda: count_decisions(logs) > 900)  # 30 MB in each
        player = psutil.Process(lives(logs)[0])
        player.suspend()
        run.wait_for(
            lambda: all(len(f.read_bytes().lstrip(b"\0")) <= 1 << 20 for f in logs.glob("Player-*"))
        )
        player.kill()
        run.wait_for(lambda: len(lives(logs)) == 2)
    for name in ("Player-0-prev-1.log", "Player-0-console-prev-1.log"):
        kept = (logs / name).read_bytes()
        assert len(kept) == 1 << 20
        assert b"\0" not in kept
        assert int(kept.rpartition(b"tick ")[2].partition(b".")[0]) > 250


@pytest.mark.parametrize(
    ("spoil", "value", "words"),
    [
        ("observation", "nan", "observed nan at index 1 of the sensor 'number and previous"),
        ("observation", "1e30", "observed 1e+30 at index 1"),
        ("reward", "inf", "got a reward of inf"),
        ("mask", "0", "had every action of branch 0 masked"),
    ],
)
def test_an_unusable_step_is_left_out_and_gets_a_neutral_action(
    tmp_path, trained, caplog, spoil, value, words
):
    run = train(numbered(tmp_path, "--spoil", spoil, "--spoil-with", value, "--spoil-every", 9))
    assert run.learner.outcome.error is None
    assert caplog.text.count(f"An agent of 'Early' {words}") == 1

    made = decisions(run, "Early")
    steps = dict(trained_steps(trained["Early"]))
    spoiled = [entry for entry in read_diary(run.folder.logs) if "spoiled" in entry]
    lost = {(0, entry[key]) for entry in spoiled for key in ("spoiled", "previous")} & made.keys()
    assert len(lost) > 100
    assert not lost & steps.keys()
    for number in (e["spoiled"] for e in spoiled if (0, e["spoiled"]) in made):
        first_allowed = int(number % 3 == 0 and spoil != "mask")
        assert made[0, number] == [0, first_allowed]

    stats = run.behavior("Early")
    assert (stats.ledger.decisions, stats.ledger.trained) == (len(made), len(steps))
    # Past max_steps no trajectory is cut.
    assert len(lost) - 20 < stats.ledger.discarded["invalid_value"] <= len(lost)
    assert np.isfinite(stats.mean_reward)
    saved = safetensors.numpy.load_file(find_checkpoints(run.folder.behavior("Early"))[-1])
    assert saved["policy.normalizer.sensors.1.count"] == len(steps) + 1


def test_a_player_that_goes_out_of_shape_is_restarted(tmp_path, caplog):
    with running(numbered(tmp_path, "--misshape-at", 30, behavior=ENDLESS)) as run:
        run.wait_for(lambda: len(lives(run.folder.logs)) == 2)
    assert "Player 0 sent a message that was refused. Cannot read the agents" in caplog.text


@pytest.mark.parametrize("is_launched", [True, False])
def test_a_strangers_calls_to_a_players_port_are_refused_and_disturb_nobody(
    tmp_path, commands, is_launched
):
    port = free_port()
    settings = numbered(tmp_path, env={"base_port": port}, behavior=ENDLESS)
    build = settings.env_settings.env_path
    if not is_launched:
        settings = run_settings(tmp_path, {"env_path": None, "base_port": port}, ENDLESS)
    step = {"header": {"status": 200}, "output": {"step": {"side_channel": b"cut short"}}}
    plausible = Message(**step), closing_message()
    messages = [b"\xff" * 9, b"", *(each.SerializeToString() for each in plausible)]

    with running(settings) as run:
        if not is_launched:
            run.wait_for(lambda: not is_free(port))
            log = run.folder.logs / "Player-0.log"
            # A slow one nearly always owes a call, which a stranger's could be taken for.
            commands.start("--mlagents-port", port, "-logFile", log, "--slow", 0, program=[build])
        run.wait_for(lambda: count_decisions(run.folder.logs) > 100)
        with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            for paused in (False, True):
                run.learner.set_paused(paused)
                for message in messages:
                    with pytest.raises(grpc.RpcError) as refusal:
                        channel.unary_unary(UNITY_EXCHANGE)(message, timeout=30)
                    assert refusal.value.code().name in ("INTERNAL", "FAILED_PRECONDITION")
        run.learner.set_paused(False)
        before = count_decisions(run.folder.logs)
        run.wait_for(lambda: count_decisions(run.folder.logs) > before + 100)
        assert len(lives(run.folder.logs)) == 1
        assert run.behavior("Early").ledger.discarded == {}


def test_a_frozen_player_does_not_outlive_its_watchdog(tmp_path):
    with running(numbered(tmp_path, "--slow", 0, behavior=ENDLESS)) as run:
        run.wait_for(lambda: count_decisions(run.folder.logs) > 10)
        player = psutil.Process(*lives(run.folder.logs))
        player.suspend()
        next(p for p in player.parents() if "watchdog.py" in " ".join(p.cmdline())).kill()
        run.wait_for(lambda: len(lives(run.folder.logs)) == 2)
        assert is_gone(player.pid)


def test_an_editor_of_another_version_is_refused_and_the_next_is_waited_for(
    tmp_path, commands, caplog
):
    port = free_port()
    old = {"introduction": {"communication_version": "0.15.0"}}
    with running(run_settings(tmp_path, {"env_path": None, "base_port": port})) as run:
        with open_channel(LearnerEndpoint(Address("127.0.0.1", port))) as channel:
            hello = Message(header={"status": 200}, output=old)
            with pytest.raises(grpc.RpcError, match="speaks version"):
                exchange_stub(channel)(hello, wait_for_ready=True, timeout=60)
        commands.start("play", "ferry", "--mlagents-port", port)
        run.wait_for(run.learner.outcome.is_over.is_set)
    assert "Player 0 was refused. The player speaks version '0.15.0'" in caplog.text
