"""The checkpoint is the truth, and a run remembers what it is, through any stop and restart."""

import json
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from corral import CorralError
from tests.support.in_process import lamp_settings, reaches
from tests.support.lamps import QUICK, lamps
from tests.support.processes import CORRAL, IS_WINDOWS, ROOT, posix_only
from tests.support.results import contents, stale_models
from trainer_service.learner.curriculum import Curriculum
from trainer_service.runs.checkpoint import read_newest
from trainer_service.runs.file_names import choose_stem, read_stems
from trainer_service.runs.metadata import find_checkpoints, read_metadata

pytestmark = pytest.mark.many_commands

ENDLESS = "--set", "default_settings.max_steps=1e9"
LESSONS = """
environment_parameters:
  size:
    curriculum:
    - {name: Easy, value: 1, completion_criteria: {behavior: Lamp, measure: progress}}
    - {name: Hard, value: 7.5}
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "c.yaml").write_text(QUICK)
    return tmp_path / "results/ppo"


@pytest.fixture
def stored(run):
    shutil.copytree(ROOT / "tests/fixtures/format-2", run)
    return run


def result_of(run):
    return json.loads((run / "result.json").read_text())


def start_training(commands, *words):
    trainer = commands.start("train", "c.yaml", *lamps(commands.folder, "Lamp"), *ENDLESS, *words)
    client = trainer.client("ppo")
    trainer.wait_for(lambda: (lamp := client.stats().behaviors.get("Lamp")) and lamp.step > 1500)
    return trainer, client


@pytest.mark.skipif(sys.platform != "linux", reason="this needs /dev/full")
def test_a_save_is_not_whole_without_its_model(commands, run):
    trainer, client = start_training(commands, "--checkpoint-seconds", 1)
    client.checkpoint()

    def fill_the_disk():  # The model's temporary file is removed after each failure.
        with suppress(FileExistsError):
            (run / ".Lamp.onnx.partial").symlink_to("/dev/full")

    trainer.wait_for(lambda: fill_the_disk() or "Cannot save the model" in trainer.output)
    client.pause()
    trainer.wait_for(lambda: not (run / ".Lamp.onnx.partial").is_symlink())
    (run / ".Lamp.onnx.partial").mkdir()
    client.resume()
    version = client.stats().behaviors["Lamp"].policy_version
    trainer.wait_for(lambda: client.stats().behaviors["Lamp"].policy_version > version + 1)
    trainer.press_ctrl_c()
    assert trainer.finish() == 1
    assert "Error: Cannot save the model" in trainer.output
    assert "Lamp.onnx" in stale_models(run)


def test_a_resume_brings_every_file_into_line_before_any_agent_appears(commands, stored):
    (stored / "Lamp-best.onnx").write_text("stale")
    (stored / "Lamp.onnx").unlink()
    (stored / "result.json").unlink()
    with (stored / "stats.csv").open("a") as table:
        table.write("Lamp,9000,1.0,Lost,1\n")
    commands.start("learner", "--resume").client("ppo").stop()
    assert not stale_models(stored)
    assert "Lost" not in (stored / "stats.csv").read_text()
    assert result_of(stored)["behaviors"]["Lamp"]["step"] == 1536


def test_a_checkpoint_on_request_stays_when_an_interim_one_has_its_step(commands, run):
    trainer, client = start_training(commands)
    client.pause()
    steps = [None]
    trainer.wait_for(lambda: steps.append(client.checkpoint()["Lamp"]) or steps[-1] == steps[-2])
    path = run / f"Lamp/Lamp-{steps[-1]}.safetensors"
    client.set("beta", 0.1)  # This makes an interim checkpoint due.
    trainer.wait_for(lambda: read_metadata(path).overrides)
    assert not read_metadata(path).is_interim


@posix_only("way to remove a folder whose files are open")
def test_a_run_takes_back_a_folder_that_is_deleted(commands, run):
    trainer, client = start_training(commands)
    client.checkpoint()
    run.rename(run.with_name("trash"))
    client.checkpoint()
    trainer.wait_for((run / "Lamp-best.onnx").exists)
    assert (run / "run_logs/address").exists()
    assert "is still running" in commands.run("learner", "c.yaml", "--resume")[1]
    commands.succeed("stop", run)
    assert trainer.finish() == 0
    assert not stale_models(run)
    assert "Lamp,500," in (run / "stats.csv").read_text()
    assert (run / "configuration.yaml").exists()


@posix_only("way to remove a folder whose files are open")
def test_a_run_whose_folder_cannot_be_written_saves_beside_it(commands, run):
    trainer, _ = start_training(commands)
    run.rename(run.with_name("trash"))
    while not run.is_file():  # Permissions would not stop root, but a file in the way does.
        shutil.rmtree(run, ignore_errors=True)
        with suppress(OSError), run.open("x"):
            pass
    trainer.press_ctrl_c()
    assert trainer.finish() == 1
    assert f"It is saved in {run}-rescued-1 instead" in trainer.output
    assert "Traceback" not in trainer.output
    assert not stale_models(run.with_name("ppo-rescued-1"))


def test_behaviors_with_confusable_names_keep_their_own_files(commands, run, tmp_path):
    names = "Ball", "Ball-best", "ball", "Ball.onnx", 'a:b?*"|', "CON"
    scene = lamps(tmp_path, *names)
    commands.succeed("train", "c.yaml", *scene)
    files = [path.name.casefold() for path in run.iterdir()]
    assert not [p for p in run.rglob("*") if re.search(r'[:?*"|]|^CON\b', p.name)]
    assert len(files) == len(set(files)) == 4 + 3 * len(names)
    assert not stale_models(run)
    output = commands.succeed("train", *scene, "--resume")
    assert all(f"Resuming {name} from step" in output for name in names)
    played = commands.succeed("evaluate", run, *scene[:2], "--episodes", 1)
    for name, stem in read_stems(run).items():  # Whichever appeared first has its plain name.
        assert f"{name}, by {run / stem}.onnx" in played


@pytest.mark.parametrize("other", ["é", "E\u0301", "É.", "É-BEST"])
def test_a_stem_avoids_what_any_file_system_takes_for_the_same_name(other):
    assert choose_stem(other, ["É"]) == ("É%2E" if other == "É." else f"{other}~2")
    assert choose_stem("Result.json", []) == "Result.json~2"


@posix_only("SIGTERM")
def test_sigterm_writes_every_checkpoint_before_any_model(commands, run, tmp_path):
    names = [f"B{n}" for n in range(12)]
    trainer = commands.start("train", "c.yaml", *lamps(tmp_path, *names, agents=1), *ENDLESS)
    client = trainer.client("ppo")
    trainer.wait_for(lambda: sum(b.step > 0 for b in client.stats().behaviors.values()) == 12)
    trainer.process.terminate()
    assert trainer.finish() == 143
    checkpoints, models = (
        [path.stat().st_mtime_ns for path in run.glob(f"*/*[0-9].{kind}")]
        for kind in ("safetensors", "onnx")
    )
    assert len(checkpoints) == len(models) == 12
    assert max(checkpoints) <= min(models)


def test_a_resume_keeps_its_configuration_and_its_lesson_by_name(commands, run, tmp_path):
    (tmp_path / "c.yaml").write_text(QUICK + LESSONS)
    scene = lamps(tmp_path, "Lamp")
    commands.succeed("train", "c.yaml", *scene)
    assert "Changed in" not in commands.succeed("train", "--resume", "--num-workers", 0)
    assert "Lesson of size: 1, Hard, with the value 7.5" in commands.succeed("stats", run)
    easy = LESSONS.splitlines()[4]
    inserted = LESSONS.replace(easy, f"{easy}\n{easy.replace('Easy', 'Medium')}")
    (tmp_path / "c.yaml").write_text(QUICK + inserted.replace("progress", "progress, threshold: 1"))
    commands.succeed("train", "c.yaml", *scene, "--resume", "--set", "default_settings.max_steps=1")
    assert result_of(run)["lessons"] == {"size": 2}


def test_a_behavior_without_a_checkpoint_starts_as_the_run_first_would_have(
    commands, run, tmp_path
):
    commands.succeed("train", "c.yaml", *lamps(tmp_path, "Lamp"), "--run-id", "a")
    line = "train", "c.yaml", *lamps(tmp_path, "Lamp", "Mate"), "--auto-resume"
    output = commands.succeed(*line, "--initialize-from", "a")
    source = Path("results/a")
    assert f"Mate starts untrained, since {source} has checkpoints only for Lamp" in output
    for checkpoint in find_checkpoints(run / "Lamp"):
        checkpoint.unlink()
    model = (run / "Lamp.onnx").read_bytes()
    assert f"Initializing Lamp from {source}" in commands.succeed(*line)
    assert (run / "earlier-results/1/Lamp.onnx").read_bytes() == model
    shutil.rmtree(tmp_path / "results/a")
    output = commands.succeed("train", *lamps(tmp_path, "Lamp", "Mate", "New"), "--resume")
    assert f"New starts untrained, since {source} has no checkpoints now" in output


def test_sensors_may_be_renamed_but_not_swapped(commands, run, tmp_path):
    commands.succeed("train", "c.yaml", *lamps(tmp_path, "Lamp", sensors=("Eye", "Noise")))
    swapped = lamps(tmp_path, "Lamp", sensors=("Noise", "Sight"))
    shutil.copy(run / "Lamp.onnx", tmp_path)
    for words in (
        ("train", "c.yaml", *swapped, "--resume"),
        ("evaluate", "Lamp.onnx", *swapped[:2]),
    ):
        code, output = commands.run(*words)
        assert code == 1
        assert "['Noise', 'Sight'] in the scene, but ['Eye', 'Noise'] in" in output
    line = "train", "c.yaml", *swapped, "--initialize-from", "ppo", "--run-id", "b"
    assert "'Noise' is unchanged. The sensor 'Sight' was 'Eye'." in commands.succeed(*line)
    commands.succeed("train", *lamps(tmp_path, "Lamp", sensors=("Gaze", "Noise")), "--resume")
    assert read_newest(run / "Lamp").metadata.spec.sensor_names == ["Gaze", "Noise"]


def test_a_run_finishes_without_a_behavior_that_has_left_the_scene(commands, run, tmp_path):
    commands.succeed("train", "c.yaml", *lamps(tmp_path, "Lamp", "Mate"))
    before = contents(run / "Mate")
    longer = "--set", "default_settings.max_steps=9000", "--timeout-wait", 12
    output = commands.succeed("train", *lamps(tmp_path, "Lamp"), "--resume", *longer)
    assert "The run ends without Mate" in output
    assert (contents(run / "Mate"), result_of(run)["absent"]) == (before, ["Mate"])
    assert (result_of(run)["stopped_by"], [*result_of(run)["behaviors"]]) == (
        "max_steps",
        ["Mate", "Lamp"],
    )
    assert "finished" in commands.succeed("stats", run)


def test_settings_change_live_and_last_over_a_resume(commands, run, tmp_path):
    constant = "  hyperparameters: {learning_rate_schedule: constant, batch_size: 64, "
    text = QUICK.replace("  hyperparameters: {batch_size: 64, ", constant)
    (tmp_path / "c.yaml").write_text(text + "environment_parameters: {gravity: 9}")
    trainer, client = start_training(commands)

    def scheduled(client):
        scalars = client.stats(cursor=0).history[-1].scalars
        return [
            round(scalars.get(f"Policy/{t}", 0), 6) for t in ("Learning Rate", "Beta", "Epsilon")
        ]

    path = "behaviors.Lamp.hyperparameters.learning_rate"
    assert "learning_rate of Lamp is set to 0.001" in commands.succeed("set", run, path, 0.001)
    client.set("beta", 0.02), client.set("epsilon", 0.3)
    trainer.wait_for(lambda: scheduled(client) == [0.001, 0.02, 0.3])
    for name, value, message in [
        ("batch_size", 8, "cannot change in a live run"),
        ("engine_settings.time_scale", 8, "cannot change in a live run"),
        ("behaviors.Lump.max_steps", 8, "Did you mean behaviors.Lamp.max_steps"),
        ("Lamp.max_steps", 8, "Did you mean behaviors.Lamp.max_steps"),
        ("learning_rate", -1, "greater than or equal to 0"),
    ]:
        with pytest.raises(CorralError, match=message):
            client.set(name, value)
    assert "Did you mean 'gravity'?" in commands.succeed("set", run, "gravty", 3)
    commands.succeed("unset", run, "gravty")
    client.unset("epsilon")
    assert client.stats().parameters == {path: 0.001, path.replace("learning_rate", "beta"): 0.02}
    last_step = client.stop()["Lamp"]
    trainer.finish()

    trainer, client = start_training(commands, "--resume")
    trainer.wait_for(lambda: client.stats().behaviors["Lamp"].step > last_step + 2000)
    trainer.wait_for(lambda: scheduled(client) == [0.001, 0.02, 0.2])
    client.set("max_steps", 1)
    assert (trainer.finish(), result_of(run)["stopped_by"]) == (0, "max_steps")


def test_setting_a_parameter_again_and_again_does_not_hide_the_target(tmp_path, monkeypatch):
    observe = Curriculum.observe

    def set_at_every_delivery(curriculum, *arguments):
        observe(curriculum, *arguments)
        curriculum.set_parameter("wind", 1)

    monkeypatch.setattr(Curriculum, "observe", set_at_every_delivery)
    assert reaches(0.9, lamp_settings(tmp_path, behavior={"max_steps": 6000}))
    assert (tmp_path / "results/ppo/Lamp-best.onnx").exists()


def test_inference_under_its_own_id_writes_statistics_and_no_model(commands, stored, tmp_path):
    before = contents(stored)
    watch = stored.with_name("watch")
    for _ in range(2):
        line = "train", "c.yaml", *lamps(tmp_path, "Lamp"), "--inference", "--run-id", "watch"
        player = commands.start(*line, "--initialize-from", "ppo")
        player.wait_to_say("Not Training")
        player.press_ctrl_c()
        assert player.finish() == 0
    for folder in (watch, watch / "earlier-results/1"):
        assert "Cumulative Reward" in (folder / "stats.csv").read_text()
        assert [path.name[:6] for path in (folder / "Lamp").iterdir()] == ["events"]
    assert contents(stored) == before


def test_a_closed_stdout_and_a_users_own_workers_module(commands, run, tmp_path):
    closed = ["sh", "-c", 'exec "$@" >&- <&-', "sh", *CORRAL]
    if IS_WINDOWS:
        closed[:5] = [Path(sys.executable).with_name("pythonw.exe")]
    commands.succeed("train", "c.yaml", *lamps(tmp_path, "Lamp"), program=closed)
    assert not stale_models(run)
    (tmp_path / "workers.py").touch()
    (tmp_path / "script.py").write_text("import corral\ncorral.train('c.yaml')")
    for words in (("script.py",), ("-m", "corral", "--help")):
        last_line = commands.run(*words, program=[sys.executable])[1].splitlines()[-1]
        assert "workers.py hides corral's own package `workers`. Rename it." in last_line


def test_a_checkpoint_that_is_asked_for_while_the_run_stops_leaves_its_status(commands, run):
    trainer, client = start_training(commands)
    trainer.press_ctrl_c()
    with suppress(CorralError):
        while client.checkpoint():
            pass
    assert (trainer.finish(), result_of(run)["stopped_by"]) == (0, "signal")
