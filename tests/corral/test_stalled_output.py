"""Nothing that a run writes to can freeze it: not the terminal, a stats writer or a slow save."""

import json
import os
import sys

import pytest

from tests.support.processes import ENDLESS
from tests.support.results import stale_models

BALL = "train", "c.yaml", "--env", "builtin:ball", "--num-workers", 0
WRITERS = """
import time
from corral import Client
from corral.plugins import StatsWriter

class Stuck(StatsWriter):
    def __init__(self, folder):
        self.folder = folder

    def write(self, summary, samples):
        (self.folder / "writing").touch()
        time.sleep(3600)

class Stopper(Stuck):
    def write(self, summary, samples):
        if summary.step == 2000:
            steps = Client((self.folder / "run_logs/address").read_text()).stop()
            (self.folder / "stopped").write_text(str(steps["Ball"]))
"""
SLOW_REPLAY_SAVE = """
import os, pathlib, time, numpy
from corral.__main__ import main

def savez(*arguments, savez=numpy.savez, **arrays):
    pathlib.Path("saving").touch()
    while not os.path.exists("go on"):
        time.sleep(0.02)
    savez(*arguments, **arrays)

numpy.savez = savez
main()
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "c.yaml").write_text(ENDLESS)
    return tmp_path / "results/ppo"


@pytest.fixture
def writers(commands, tmp_path):
    """Installs the two stats writers as plugins."""
    (tmp_path / "writers.py").write_text(WRITERS)
    (package := tmp_path / "writers-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: writers\nVersion: 1\n")
    entries = "[corral.stats_writers]\nstuck = writers:Stuck\nstopper = writers:Stopper\n"
    (package / "entry_points.txt").write_text(entries)


def step_of(client):
    return sum(behavior.step for behavior in client.stats().behaviors.values())


@pytest.mark.skipif(sys.platform != "linux", reason="this sets the size of a pipe")
def test_a_run_trains_answers_saves_and_exits_while_nobody_reads_its_output(commands, run):
    import fcntl

    reader, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)))
    trainer = commands.start(*BALL, stdout=writer, stderr=writer)
    with trainer.client("ppo") as client:
        trainer.wait_for(lambda: step_of(client) > 3000)
        assert client.checkpoint()["Ball"] > 3000
    trainer.process.terminate()
    assert trainer.finish() == 143
    assert not stale_models(run)
    assert "Ball. Step: 3000." in (run / "run_logs/learner.log").read_text()
    os.close(reader)
    os.close(writer)


def test_a_stuck_stats_writer_holds_up_neither_stats_nor_ctrl_c_and_costs_no_row(
    commands, run, writers
):
    trainer = commands.start(*BALL, "--set", "stats_writers.stuck={}")
    trainer.wait_for((run / "writing").exists)
    with trainer.client("ppo") as client:
        trainer.wait_for(lambda: step_of(client) > 4000)
    trainer.press_ctrl_c()
    assert trainer.finish() == 0
    assert "The stats writer 'stuck' has not finished" in trainer.output
    last = json.loads((run / "result.json").read_text())["behaviors"]["Ball"]["step"]
    steps = {int(row.split(",")[1]) for row in (run / "stats.csv").read_text().splitlines()[1:]}
    assert steps == set(range(1000, last + 1, 1000))


def test_a_stats_writer_can_stop_the_run(commands, run, writers):
    commands.succeed(*BALL, "--set", "stats_writers.stopper={}")
    assert (run / f"Ball/Ball-{(run / 'stopped').read_text()}.safetensors").exists()


def test_stats_answer_while_a_replay_buffer_is_saved(commands, run, tmp_path):
    sac = "trainer_type: sac, hyperparameters: {save_replay_buffer: true, steps_per_update: 20}"
    small = "network_settings: {hidden_units: 8}, checkpoint_interval: 1000, summary_freq: 1000"
    (tmp_path / "c.yaml").write_text(f"default_settings: {{{sac}, {small}, max_steps: 3000}}")
    trainer = commands.start(*BALL, program=[sys.executable, "-c", SLOW_REPLAY_SAVE])
    trainer.wait_for((tmp_path / "saving").exists)
    with trainer.client("ppo") as client:
        # The workers fill the next buffer, after which an update would need the replay buffer.
        trainer.wait_for(lambda: client.stats().time.workers.waiting > 0.5)
    (tmp_path / "go on").touch()
    assert trainer.finish() == 0
    assert (run / "Ball/replay.npz").exists()
