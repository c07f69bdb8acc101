"""`corral tune`, with real trials."""

import json
import re
import shutil
import sys
from contextlib import closing

import pytest
import yaml
from click.testing import CliRunner

from corral.cli.main import cli
from corral.tuning.local_runner import divide_machine
from corral.tuning.ranges import Range, assignments_for
from tests.support.cluster import HEAD, SECOND, TwoNodes
from tests.support.processes import ROOT, make_build, posix_only, wait_until
from trainer_service.config.run import RunSettings

USELESS = """
behaviors:
  Slider:
    hyperparameters: {batch_size: 128, buffer_size: 512, learning_rate: 1.0e-8}
    network_settings: {hidden_units: 32, normalize: true}
    max_steps: 20000
"""
ENDLESS = USELESS.replace("20000", "1e9\n    summary_freq: 500")
FLAGS = "c.yaml", "--env", "Game", "--seed", 1


@pytest.fixture(autouse=True)
def _build(tmp_path):
    # The frame rate makes a trial long enough to be stopped, on any machine.
    make_build(tmp_path, [sys.executable, "-m", "tests.support.slider_scene", "--frame-rate", 250])


def trials(tmp_path):
    record = tmp_path / "results/tune/trials.json"
    return json.loads(record.read_text())["trials"] if record.exists() else []


def learner_log(tmp_path, trial):
    log = tmp_path / "results/tune" / trial / "run_logs/learner.log"
    return log.read_text() if log.exists() else ""


def is_training(tmp_path, trial):
    return any(tmp_path.glob(f"results/tune/{trial}/Slider/events*"))


def environs_of_trials(commands):
    return [process.info["environ"] for process in commands.find("corral.runtime.run_process")]


@pytest.mark.long
def test_a_search_mends_a_useless_learning_rate_across_an_interruption(commands, tmp_path):
    (tmp_path / "c.yaml").write_text(USELESS)
    command = "tune", *FLAGS, "--trials", 8, "--parallel", 2, "--search", "learning_rate=1e-7..1e-2"
    started = commands.start(*command)
    started.wait_to_say("trial-3 begins")
    started.press_ctrl_c()
    assert started.finish() == 0, started.output
    assert "--resume" in started.output
    wait_until(lambda: not commands.leftovers())
    before = trials(tmp_path)

    output = commands.succeed(*command, "--resume")
    after = trials(tmp_path)
    assert [each["values"] for each in after[: len(before)]] == [each["values"] for each in before]
    assert len(after) == 8
    assert {each["state"] for each in after} == {"finished", "stopped early"}
    best = max(
        (each for each in after if each["state"] == "finished"),
        key=lambda each: each["progress"]["score"],
    )
    assert best["progress"]["score"] > 0.5
    assert output.split("Trial ")[1].splitlines()[1].startswith(best["name"])
    written = yaml.safe_load((tmp_path / "results/tune/best.yaml").read_text())
    rate = written["behaviors"]["Slider"]["hyperparameters"]["learning_rate"]
    assert rate == pytest.approx(best["values"]["learning_rate"], rel=1e-3)
    assert not list(tmp_path.rglob("*.pkl"))


@pytest.mark.long
def test_a_failed_trial_is_listed_and_the_search_goes_on(commands, tmp_path):
    (tmp_path / "c.yaml").write_text(USELESS)
    shorter = "--set", "behaviors.Slider.max_steps=2000"
    search = "--search", "init_path=null,missing.safetensors", *shorter
    output = commands.succeed("tune", *FLAGS, *search, "--trials", 4, "--parallel", 2)
    assert "has failed: There is no checkpoint for 'Slider'" in output
    assert {"failed", "finished"} <= {each["state"] for each in trials(tmp_path)}
    assert "Traceback" not in output
    assert "max_steps: 20000" in (tmp_path / "results/tune/best.yaml").read_text()


@pytest.mark.long
@posix_only("SIGTERM")
def test_a_signal_saves_a_trial_that_is_far_from_its_next_report(commands, tmp_path):
    (tmp_path / "c.yaml").write_text(ENDLESS)
    search = "--search", "learning_rate=1e-4..1e-2", "--parallel", 1
    started = commands.start("tune", *FLAGS, *search)
    started.wait_for(lambda: is_training(tmp_path, "trial-1"))
    started.process.terminate()
    assert started.finish() == 143, started.output
    assert "--resume" in started.output
    assert (tmp_path / "results/tune/trial-1/Slider.onnx").exists()
    assert {each["state"] for each in trials(tmp_path)} == {"unfinished"}


@pytest.mark.long
def test_a_killed_search_leaves_no_process_and_resumes_at_once(commands, tmp_path):
    (tmp_path / "c.yaml").write_text(ENDLESS)
    command = "tune", *FLAGS, "--search", "learning_rate=1e-4..1e-2", "--parallel", 1
    killed = commands.start(*command)
    killed.wait_for(lambda: is_training(tmp_path, "trial-1"))
    before = trials(tmp_path)
    killed.process.kill()

    resumed = commands.start(*command, "--resume")
    resumed.wait_for(lambda: "Resuming Slider from step" in learner_log(tmp_path, "trial-1"))
    resumed.process.kill()
    wait_until(lambda: not commands.leftovers())
    assert trials(tmp_path) == before


@pytest.mark.long
def test_trials_share_the_cores_and_see_no_gpu_unasked(commands, tmp_path):
    (tmp_path / "c.yaml").write_text(ENDLESS)
    large_machine = {"CORRAL_CORES": "12", "CUDA_VISIBLE_DEVICES": "0,1"}
    search = "--search", "learning_rate=1e-4..1e-2", "--parallel", 2
    started = commands.start("tune", *FLAGS, *search, environ=large_machine)
    for trial in ("trial-1", "trial-2"):
        started.wait_for(lambda trial=trial: is_training(tmp_path, trial))
        # Of six cores, the player takes one and the worker another.
        assert "Cores: 6. Learner: cpu, 4 torch thread(s)" in learner_log(tmp_path, trial)
    assert [each["CUDA_VISIBLE_DEVICES"] for each in environs_of_trials(commands)] == ["-1", "-1"]
    assert not commands.find("raylet")
    started.press_ctrl_c()
    assert started.finish() == 0, started.output
    assert "Cores:" not in started.output  # A trial's own log stays in its folder.


@pytest.mark.parametrize(
    ("trials_left", "parallel", "device", "cores", "gpus"),
    [
        (16, None, None, "2", ["-1"] * 8),
        (2, None, "cpu", "8", ["-1"] * 2),
        (32, 32, None, "1", ["-1"] * 32),
        (16, None, "cuda", "8", ["3", "5"]),
        (16, 4, "cuda", "4", ["3", "5", "3", "5"]),
        (16, None, "cuda:1", "16", ["3,5"]),
    ],
)
def test_a_machine_is_divided_among_the_trials(
    monkeypatch, trials_left, parallel, device, cores, gpus
):
    monkeypatch.setenv("CORRAL_CORES", "16")
    environ = {"CUDA_VISIBLE_DEVICES": "3, 5"}
    slots = divide_machine(environ, trials=trials_left, parallel=parallel, players=1, device=device)
    assert {slot["CORRAL_CORES"] for slot in slots} == {cores}
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in slots] == gpus


def resume_old_search(tmp_path, trial_count):
    """Copy the search that release 0.2.0 stored, and return the command that resumes it."""
    shutil.copytree(ROOT / "tests/fixtures/search-0.2.0", tmp_path / "results/tune")
    (tmp_path / "c.yaml").write_text(USELESS.replace("20000", "2000"))
    search = "--search", "learning_rate=1e-5..1e-2", "--search", "hidden_units=16,32"
    return ["tune", *map(str, FLAGS), *search, "--resume", "--trials", str(trial_count)]


def test_a_search_of_release_0_2_0_is_ranked_as_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(cli, resume_old_search(tmp_path, 4), obj={})
    assert re.findall(r"^trial-(\d) ", result.stdout, re.MULTILINE) == list("41235"), result.output
    best = yaml.safe_load((tmp_path / "results/tune/best.yaml").read_text())["behaviors"]["Slider"]
    assert best["hyperparameters"]["learning_rate"] == pytest.approx(0.0004135, rel=1e-3)


@pytest.mark.long
def test_a_search_of_release_0_2_0_resumes_with_its_trials(commands, tmp_path):
    command = resume_old_search(tmp_path, 6)
    before = trials(tmp_path)
    output = commands.succeed(*command, "--parallel", 2)
    after = trials(tmp_path)
    assert re.findall(r"(trial-\d) begins", output) == ["trial-5", "trial-6"]
    assert [each["values"] for each in after[:5]] == [each["values"] for each in before]
    assert {each["state"] for each in after} <= {"finished", "stopped early"}


@pytest.mark.parametrize(
    ("ranges", "values", "message"),
    [
        (["trainer_type", None, ["theirs:X", "ppo"]], {"trainer_type": "ppo"}, "Give the same"),
        (["beta", [0.1, 0.2], []], {"beta": 0.1, "trainer_type": "theirs:X"}, "is damaged"),
        (["beta", [0.1, 0.2], []], {"beta": "theirs:X"}, "is damaged"),
    ],
)
def test_a_stored_search_cannot_name_a_plugin(tmp_path, monkeypatch, ranges, values, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.yaml").write_text(USELESS)
    folder = tmp_path / "results/tune"
    folder.mkdir(parents=True)
    study = {"ranges": [ranges], "seed": 1, "trials": [{"name": "trial-1", "values": values}]}
    (folder / "trials.json").write_text(json.dumps(study))
    words = ["tune", *map(str, FLAGS), "--resume", "--search", "beta=0.1..0.2"]
    assert message in CliRunner().invoke(cli, words, obj={}).output


def test_a_short_key_reaches_listed_and_unlisted_behaviors():
    settings = RunSettings.model_validate({"default_settings": {}, "behaviors": {"A": {}}})
    assert list(assignments_for({"lambd": 0.99996}, settings)) == [
        (f"{section}.hyperparameters.lambd", 0.99996)
        for section in ("behaviors.A", "default_settings")
    ]


def test_a_range_is_read_as_people_write_it():
    assert Range.parse("a = 1e-5 .. 1e-2").bounds == (1e-5, 1e-2)
    assert Range.parse("a=3e-5..3e-4").is_logarithmic
    assert not Range.parse("a=0..1.0").is_logarithmic
    assert list(map(type, Range.parse("a=1..4").bounds)) == [int, int]
    assert Range.parse("a=64, 128").choices == ("64", "128")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Name each setting to try once"),
        (["--search", "learning_rate"], "has no choice of values"),
        (["--search", "learning_rate=1..0"], "the lower one first"),
        (["--search", "learning_rate=nan..1"], "the lower one first"),
        (["--search", "lerning_rate=0.1,0.2"], "unknown key 'lerning_rate'"),
        (["--search", "batch_size=0..8"], "--search behaviors.Slider.hyperparameters.batch_size"),
        (["--search", "hidden_units=1e1..1e2"], "hidden_units"),
        (["--search", "env_settings.seed=1,2"], "would change nothing"),
        (["--resume"], "no search to resume"),
        (["--search", "beta=0.1,0.2", "--torch-device", "cuda"], "torch sees none"),
    ],
)
def test_a_mistake_is_refused_before_a_trial_starts(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.yaml").write_text(USELESS)
    without_gpus = {"CUDA_VISIBLE_DEVICES": "-1"}
    result = CliRunner().invoke(cli, ["tune", *map(str, FLAGS), *flags], obj=without_gpus)
    assert result.exit_code == 1
    assert message in result.output
    assert not trials(tmp_path)


@pytest.mark.long
@posix_only("Ray cluster")
def test_trials_run_on_a_cluster(tmp_path):
    (tmp_path / "c.yaml").write_text(USELESS.replace("20000", "2000"))
    with closing(TwoNodes(tmp_path)) as cluster:
        cluster.start_head()
        search = "--search", "init_path=null,missing.safetensors", "--trials", 4
        output = cluster.succeed("tune", *FLAGS, *search, "--ray-address", cluster.head_address)
    assert "has failed: There is no checkpoint for 'Slider'" in output
    assert "Traceback" not in output
    assert {each["state"] for each in trials(tmp_path)} >= {"finished", "failed"}
    for trial in trials(tmp_path):
        has_model = (tmp_path / "results/tune" / trial["name"] / "Slider.onnx").exists()
        assert has_model == (trial["state"] != "failed")


@pytest.mark.long
@posix_only("Ray cluster")
def test_a_trial_on_a_cluster_has_only_what_it_reserves_and_ends_with_its_search(tmp_path):
    (tmp_path / "c.yaml").write_text(ENDLESS)
    with closing(TwoNodes(tmp_path)) as cluster:
        cluster.start_head()
        cluster.start_second()  # Each node has one CPU, and this node has a GPU too.
        search = "--search", "learning_rate=1e-4..1e-2", "--ray-address", cluster.head_address

        def reservations():
            names = "CORRAL_TEST_NODE", "CORRAL_CORES", "CUDA_VISIBLE_DEVICES"
            environs = environs_of_trials(cluster.commands)
            return {tuple(environ[name] for name in names) for environ in environs}

        # The third trial waits for a CPU, and must not hold up Ctrl-C.
        started = cluster.start("tune", *FLAGS, *search, "--parallel", 3)
        started.wait_for(lambda: len(list(tmp_path.glob("results/tune/*/Slider/events*"))) == 2)
        assert reservations() == {(HEAD, "1", "-1"), (SECOND, "1", "-1")}
        started.press_ctrl_c()
        assert started.finish() == 0, started.output
        assert len(list(tmp_path.glob("results/tune/*/Slider.onnx"))) == 2
        assert [each["state"] for each in trials(tmp_path)] == ["unfinished"] * 3

        started = cluster.start("tune", *FLAGS, *search, "--torch-device", "cuda", "--resume")
        assert started.wait_for(reservations) == {(SECOND, "1", "0")}
        started.process.kill()
        wait_until(lambda: not reservations())

        started = cluster.start("tune", *FLAGS, *search, "--run-id", "killed")
        started.wait_for(lambda: len(list(tmp_path.glob("results/killed/*/Slider/events*"))) == 2)
        cluster.lose_second()
        started.wait_to_say("has failed: Ray has lost the trial's task")
        started.process.kill()
        wait_until(lambda: not reservations() and not cluster.commands.find("slider_scene"))
