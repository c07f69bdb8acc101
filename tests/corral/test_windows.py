"""What Windows does differently. Elsewhere, its refusal to touch an open file is simulated."""

import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from corral import CorralError
from corral.hub.public_copy import write_public_copy
from corral.runtime.signals import StopRequest, catch_signals, on_console_event
from tests.support.in_process import run_settings, running, train
from tests.support.processes import (
    ENDLESS,
    IS_WINDOWS,
    ROOT,
    TEST_PLAYER,
    make_build,
    python,
    wait_until,
)
from tests.support.results import contents, stale_models
from trainer_service.config.run import RunSettings
from trainer_service.core.output import files
from trainer_service.core.output.file_transfer import FileChunk, write_chunks
from trainer_service.runs.file_names import behavior_name, escape
from trainer_service.runs.metadata import find_checkpoints
from trainer_service.runs.run_folder import RunFolder

windows_only = pytest.mark.skipif(not IS_WINDOWS, reason="this needs Windows")


@contextmanager
def held_open(held):
    if IS_WINDOWS:
        with held.open("rb"):
            yield
        return

    def refusing(method):
        def call(*paths, **options):
            if held in paths:
                (error := PermissionError(13, "Access is denied")).winerror = 5
                raise error
            return method(*paths, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, refusing(getattr(Path, name)))
        yield


def resumed(tmp_path, **behavior):
    return run_settings(tmp_path, behavior=behavior, options={"resume": True})


def test_a_file_that_is_open_for_a_moment_is_replaced(tmp_path, monkeypatch):
    (path := tmp_path / "model").write_bytes(b"old")
    (holder := held_open(path)).__enter__()
    monkeypatch.setattr(files.time, "sleep", lambda s: s and holder.__exit__(None, None, None))
    files.write_atomically(path, b"new")
    assert path.read_bytes() == b"new"


def test_a_model_that_stays_open_is_written_beside_and_fails_the_run(tmp_path, commands):
    folder = train(run_settings(tmp_path, behavior={"max_steps": 600})).folder
    model = folder.model("Ferry")
    newer = folder.path / "Ferry~new.onnx"
    with held_open(model):
        error = train(resumed(tmp_path, max_steps=1500)).learner.outcome.error
    assert f"{model} is open in another program" in str(error)
    assert f"The current model is {newer}" in str(error)
    checkpoint = find_checkpoints(folder.behavior("Ferry"))[-1]
    assert newer.read_bytes() == checkpoint.with_suffix(".onnx").read_bytes() != model.read_bytes()
    played = commands.succeed("evaluate", folder.path, "--env", "builtin:ferry", "--episodes", 1)
    assert f"by {newer}" in played

    assert train(resumed(tmp_path, max_steps=1)).learner.outcome.error is None
    assert (stale_models(folder.path), newer.exists()) == ([], False)


@pytest.mark.parametrize("age_s", [-60, 60])
def test_the_later_of_a_model_and_the_one_beside_it_is_published(tmp_path, age_s):
    shutil.copytree(ROOT / "tests/fixtures/format-2", run := tmp_path / "ppo")
    model = run / "Lamp.onnx"
    beside = run / "Lamp~new.onnx"
    model.write_bytes(b"model")
    beside.write_bytes(b"beside")
    os.utime(beside, (0, model.stat().st_mtime - age_s))
    (public := tmp_path / "public").mkdir()
    write_public_copy(run, public, "a/b")
    assert (public / model.name).read_bytes() == (b"model" if age_s > 0 else b"beside")
    assert not (public / beside.name).exists()


def test_a_pull_names_the_model_that_stays_open(tmp_path):
    (model := tmp_path / "B.onnx").write_bytes(b"old")
    with held_open(model), pytest.raises(CorralError, match=r"B\.onnx is open in another"):
        write_chunks([FileChunk(model.name, b"new")], tmp_path, models_only=True)


def test_a_model_that_is_closed_again_before_the_end_is_replaced(tmp_path):
    folder = train(run_settings(tmp_path, behavior={"max_steps": 600})).folder
    with running(resumed(tmp_path, max_steps=10**9)) as run, held_open(folder.model("Ferry")):
        run.wait_for(lambda: (ferry := run.behavior("Ferry")) and ferry.policy_version > 2)
        run.learner.checkpoint()
        assert (folder.path / "Ferry~new.onnx").exists()
    assert (run.learner.outcome.error, stale_models(folder.path)) == (None, [])
    assert not list(folder.path.glob("*~new*"))


def test_an_old_checkpoint_that_is_open_is_pruned_later_and_fails_no_save(tmp_path):
    often = {"checkpoint_interval": 600, "keep_checkpoints": 1}
    folder = train(run_settings(tmp_path, behavior=often | {"max_steps": 600})).folder
    (old,) = find_checkpoints(directory := folder.behavior("Ferry"))
    with held_open(old):
        assert train(resumed(tmp_path, max_steps=2000, **often)).learner.outcome.error is None
    assert (len(find_checkpoints(directory)), stale_models(folder.path)) == (2, [])
    train(resumed(tmp_path, max_steps=2600, **often))
    assert len(find_checkpoints(directory)) == 1


def test_force_names_an_open_file_and_removes_nothing(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format-2", run := tmp_path / "ppo")
    settings = RunSettings(checkpoint_settings={"results_dir": tmp_path, "force": True})
    folder = RunFolder.at(run)
    before = contents(run)
    with (
        folder.claim(settings.checkpoint_settings),
        held_open(folder.stats_csv),
        pytest.raises(CorralError, match=r"stats\.csv is open in another program"),
    ):
        folder.begin(settings)
    assert contents(run) == before


@pytest.mark.parametrize(
    ("name", "escaped"),
    [
        ('a:b?*"|<>', "a%3Ab%3F%2A%22%7C%3C%3E"),
        *(("CON", "%43ON"), ("nul.x", "%6Eul.x"), ("COM1", "%43OM1"), ("Mr. ", "Mr.%20")),
        *((name, name) for name in ("CONE", "100%", "%41", "Bäll v1.2")),
    ],
)
def test_a_name_that_windows_forbids_is_escaped_and_read_back(name, escaped):
    assert escape(name) == escaped
    assert behavior_name(escaped) == behavior_name(f"{escaped}~2") == name


def test_a_closing_console_requests_a_stop_and_is_held_until_the_run_has_saved():
    request = StopRequest()
    has_finished = threading.Event()
    assert not on_console_event(request, has_finished, 0), "Ctrl-C is left to Python"
    with ThreadPoolExecutor() as threads:
        closing = threads.submit(on_console_event, request, has_finished, 2)
        wait_until(lambda: request.received)
        assert not closing.done()
        has_finished.set()
        assert closing.result()


@windows_only
def test_ctrl_break_is_like_ctrl_c():
    with catch_signals() as stop:
        signal.raise_signal(signal.SIGBREAK)
    assert (stop.received, stop.exit_code) == (signal.SIGBREAK, 0)


# CtrlRoutine is what the console runs, on a new thread, when its window is closed.
CLOSED_AFTER_A_SUMMARY = """
import ctypes, os, pathlib, threading, time
from corral.__main__ import main

def close():
    while not os.path.exists("results/ppo/stats.csv"):
        time.sleep(0.1)
    ctypes.WinDLL("kernelbase").CtrlRoutine(ctypes.c_void_p(2))
    os._exit(77)

threading.Thread(target=close, daemon=True).start()
main()
"""


@windows_only
def test_closing_the_console_saves(commands, tmp_path):
    (tmp_path / "c.yaml").write_text(ENDLESS)
    line = "train", "c.yaml", "--env", "builtin:ball", "--num-workers", 0
    _, output = commands.run(*line, program=python(CLOSED_AFTER_A_SUMMARY))
    run = tmp_path / "results/ppo"
    assert json.loads((run / "result.json").read_text())["stopped_by"] == "signal", output
    assert not stale_models(run)


def test_a_run_on_ray_ends_without_a_crash(commands, tmp_path):
    commands.succeed("train", "--env", "builtin:ball", "--set", "behaviors.Ball.max_steps=100")
    log = (tmp_path / "results/ppo/run_logs/workers.log").read_text(errors="replace")
    assert "fatal" not in log.lower()


# On Windows a watchdog's job object takes the player with it. Elsewhere the live worker does that.
@pytest.mark.parametrize(
    "victim", ["corral train", "workers.pool.host", pytest.param("watchdog.py", marks=windows_only)]
)
def test_no_player_survives_a_killed_run(commands, tmp_path, victim):
    (tmp_path / "c.yaml").write_text(ENDLESS)
    flags = "--env", make_build(tmp_path, TEST_PLAYER), "--num-workers", 0
    started = commands.start("train", "c.yaml", *flags, "--env-args", "--slow", 0)
    started.wait_to_say("Connected to Early")
    assert commands.find("watchdog.py")
    for process in {*commands.find(victim), *commands.find("corral train")}:
        process.kill()
    wait_until(lambda: not commands.leftovers(), timeout_s=15)
