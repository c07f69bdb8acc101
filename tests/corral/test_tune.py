"""`corral tune`, on a real local Ray."""

import json
import sys
from contextlib import closing

import pytest
import yaml
from click.testing import CliRunner

from corral.cli.main import cli
from corral.tuning.ranges import Range, assignments_for
from tests.support.cluster import TwoNodes
from tests.support.network import Namespace, can_isolate
from tests.support.processes import make_build, posix_only, wait_until
from trainer_service.config.run import RunSettings

USELESS = """
behaviors:
  Slider:
    hyperparameters: {batch_size: 128, buffer_size: 512, learning_rate: 1.0e-8}
    network_settings: {hidden_units: 32, normalize: true}
    max_steps: 20000
"""
FLAGS = "c.yaml", "--env", "Game", "--seed", 1


@pytest.fixture(autouse=True)
def _build(tmp_path):
    # The frame rate makes a trial long enough to be stopped, on any machine.
    make_build(tmp_path, [sys.executable, "-m", "tests.support.slider_scene", "--frame-rate", 250])


def trials(tmp_path):
    record = tmp_path / "results/tune/trials.json"
    return json.loads(record.read_text())["trials"] if record.exists() else []


@pytest.mark.long
def test_a_search_mends_a_useless_learning_rate_across_an_interruption(commands, tmp_path):
    (tmp_path / "c.yaml").write_text(USELESS)
    command = "tune", *FLAGS, "--trials", 8, "--parallel", 2, "--search", "learning_rate=1e-7..1e-2"
    prefix = Namespace(commands).prefix if can_isolate() else ()
    started = commands.start(*command, prefix=prefix)
    started.wait_to_say("trial-3 begins")
    started.press_ctrl_c()
    assert (started.finish(), "--resume" in started.output) == (0, True), started.output
    wait_until(lambda: len(commands.leftovers()) == bool(prefix))  # which holds the namespace
    before = trials(tmp_path)

    output = commands.succeed(*command, "--resume", prefix=prefix)
    after = trials(tmp_path)
    assert [each["values"] for each in after[: len(before)]] == [each["values"] for each in before]
    assert (len(after), {each["state"] for each in after}) == (8, {"finished", "stopped early"})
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
    prefix = Namespace(commands).prefix if can_isolate() else ()
    output = commands.succeed(
        "tune", *FLAGS, *search, "--trials", 4, "--parallel", 2, prefix=prefix
    )
    assert "has failed: There is no checkpoint for 'Slider'" in output
    assert {"failed", "finished"} <= {each["state"] for each in trials(tmp_path)}
    assert "Traceback" not in output
    assert "max_steps: 20000" in (tmp_path / "results/tune/best.yaml").read_text()


@pytest.mark.long
@posix_only("SIGTERM")
def test_a_signal_saves_a_trial_that_is_far_from_its_next_report(commands, tmp_path):
    (tmp_path / "c.yaml").write_text(USELESS.replace("20000", "1e9\n    summary_freq: 500"))
    prefix = Namespace(commands).prefix if can_isolate() else ()
    search = "--search", "learning_rate=1e-4..1e-2", "--parallel", 1
    started = commands.start("tune", *FLAGS, *search, prefix=prefix)
    trial = "results/tune/trial-1"
    started.wait_for(lambda: list(tmp_path.glob(f"{trial}/Slider/events*")))
    started.process.terminate()
    assert (started.finish(), "--resume" in started.output) == (143, True), started.output
    assert (tmp_path / trial / "Slider.onnx").exists()
    assert {each["state"] for each in trials(tmp_path)} == {"unfinished"}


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
    (folder := tmp_path / "results/tune").mkdir(parents=True)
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
    ],
)
def test_a_mistake_is_refused_before_ray_starts(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.yaml").write_text(USELESS)
    result = CliRunner().invoke(cli, ["tune", *map(str, FLAGS), *flags], obj={})
    assert (result.exit_code, message in result.output) == (1, True), result.output


@pytest.mark.long
@posix_only("Ray cluster")
def test_trials_run_on_a_cluster(tmp_path):
    (tmp_path / "c.yaml").write_text(USELESS.replace("20000", "2000"))
    with closing(TwoNodes(tmp_path)) as cluster:
        cluster.start_head()
        search = "--search", "learning_rate=1e-4..1e-2", "--ray-address", cluster.head_address
        cluster.succeed("tune", *FLAGS, *search, "--trials", 2)
    assert [each["state"] for each in trials(tmp_path)].count("finished") >= 1
    assert (tmp_path / "results/tune/trial-2/Slider.onnx").exists()
