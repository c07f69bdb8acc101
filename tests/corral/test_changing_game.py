"""Following a game as it changes: new sensors, going back, the Editor loop and a small student."""

import json
import re
import shutil
import sys
from itertools import pairwise

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from corral.cli.main import cli
from tests.support.data import GOAL
from tests.support.in_process import shipped_settings, train
from tests.support.processes import ENDLESS, ROOT, free_port
from tests.support.slider import slider_settings
from tests.support.slider_scene import EYE
from trainer_service.core.errors import CorralError
from trainer_service.core.specs import ActionSpec, ObservationSpec
from trainer_service.policy.export.model_info import ModelInfo
from trainer_service.restore.rewind import rewind
from trainer_service.runs.checkpoint import read_checkpoint
from trainer_service.runs.metadata import find_checkpoints, read_metadata, step_of
from trainer_service.runs.skill_levels import skill_shares
from trainer_service.runs.stored_run import StoredRun

CAMERA = ObservationSpec("Camera", (1, 2, 2), is_8_bit=True)
KINDS = {
    "ppo": ({}, ()),
    "memory": (
        {
            "network_settings": {
                "hidden_units": 32,
                "memory": {"sequence_length": 4, "memory_size": 16},
            }
        },
        (),
    ),
    "camera": ({}, (CAMERA,)),
    "sac": ({"trainer_type": "sac", "auto": True}, ()),
}


def final_reward(run):
    assert run.learner.outcome.error is None
    return next(iter(run.learner.stats().behaviors.values())).mean_reward


@pytest.mark.parametrize(
    "kind", ["ppo", *(pytest.param(k, marks=pytest.mark.long) for k in list(KINDS)[1:])]
)
def test_the_skill_outlasts_a_new_observation_sensor_and_action(monkeypatch, tmp_path, kind):
    behavior, others = KINDS[kind]
    first = slider_settings(
        monkeypatch, tmp_path, behavior | {"max_steps": 20_000}, {}, (*others, EYE)
    )
    before = final_reward(train(first))
    assert before > 0.7
    sensors = (
        ObservationSpec("Anemometer", (1,)),
        *others,
        ObservationSpec("VectorSensor_size3", (3,)),
    )
    options = {"run_id": "second", "initialize_from": "ppo"}
    changed = slider_settings(
        monkeypatch, tmp_path, behavior | {"max_steps": 900}, options, sensors, ActionSpec(2)
    )
    assert final_reward(train(changed)) > before - 0.1


def test_under_auto_a_goal_adds_little_and_an_earlier_hypernetwork_is_kept(monkeypatch, tmp_path):
    def model_size(run_id, sensors, network, **options):
        behavior = {"auto": True, "max_steps": 0, "network_settings": network}
        options |= {"run_id": run_id}
        run = train(slider_settings(monkeypatch, tmp_path, behavior, options, sensors))
        assert run.learner.outcome.error is None
        return run.folder.model("Slider").stat().st_size

    hyper = {"goal_conditioning_type": "hyper"}  # as 0.2.0 stored it
    plain = model_size("plain", (EYE,), hyper)
    assert model_size("grown", (GOAL, EYE), {}, initialize_from="plain") < 1.05 * plain
    large = model_size("large", (GOAL, EYE), hyper)
    assert model_size("large", (GOAL, EYE), {}, resume=True) > 0.95 * large > 5 * plain
    assert model_size("copy", (GOAL, EYE), {}, initialize_from="large") > 0.95 * large


def test_a_run_that_starts_far_below_its_source_says_so_before_any_update(monkeypatch, tmp_path):
    assert final_reward(train(slider_settings(monkeypatch, tmp_path, {"max_steps": 15_000}))) > 0.7

    def findings(run_id, **changes):
        options = {"run_id": run_id, "initialize_from": "ppo"}
        run = train(slider_settings(monkeypatch, tmp_path, {"max_steps": 1000}, options, **changes))
        return [each for each in run.behavior("Slider").findings if each.code == "weak-start"]

    def read_with_new_first_entry(scene, _sensor, seen):
        return np.c_[np.zeros(scene.agents), seen]

    assert not findings("same")
    longer = (ObservationSpec("VectorSensor_size3", (3,)),)
    (finding,) = findings("shifted", sensors=longer, read=read_with_new_first_entry)
    assert finding.severity == "warning"
    assert re.search("went from 2 to 3 entries.*--changed-at", finding.message)


@pytest.fixture
def ferry(tmp_path):
    def again(max_steps, learning_rate=None, **options):
        behavior = {"max_steps": max_steps, "checkpoint_interval": 8000, "summary_freq": 2000}
        if learning_rate:
            behavior["hyperparameters"] = {"learning_rate": learning_rate}
        settings = shipped_settings(tmp_path, "builtin:ferry", behavior)
        changed = settings.checkpoint_settings.model_copy(update=options)
        return train(settings.model_copy(update={"checkpoint_settings": changed}))

    return again


def test_a_checkpoints_path_and_its_lesson_can_be_started_from(ferry, monkeypatch, tmp_path):
    first = ferry(24_000)
    newest = find_checkpoints(first.folder.behavior("Ferry"))[-1]
    lessons = read_metadata(newest).curriculum.lessons
    assert lessons != {"distance": 0}
    monkeypatch.chdir(tmp_path)
    for number, source in enumerate((newest.relative_to(tmp_path), "results/ppo", "ppo")):
        run = ferry(0, run_id=f"b{number}", initialize_from=str(source), keep_lesson=number > 0)
        start = read_checkpoint(find_checkpoints(run.folder.behavior("Ferry"))[-1])
        assert start.metadata.curriculum.lessons == (lessons if number else {"distance": 0})
        name = "policy.trunk.body.layers.0.weight"
        assert (start.tensors[name] == read_checkpoint(newest).tensors[name]).all()


@pytest.mark.parametrize("target", [9000, "best"])
def test_a_run_goes_back_without_losing_what_came_later(ferry, target):
    ferry(20_000)
    folder = ferry(24_000, learning_rate=0.5, resume=True).folder
    directory = folder.behavior("Ferry")
    best = read_checkpoint(folder.best_checkpoint("Ferry"))
    contents = {path.name: path.read_bytes() for path in find_checkpoints(directory)}
    step = best.metadata.step if target == "best" else step_of(find_checkpoints(directory)[0])
    rows = folder.stats_csv.read_bytes()
    rewind(folder, target)

    resumed = ferry(0, resume=True)
    assert resumed.behavior("Ferry").step == step
    assert ModelInfo.read_from(onnx.load(folder.model("Ferry"))).step == step
    kept = folder.path / "earlier-results/1"
    for name, content in contents.items():
        path = kept / "Ferry" / name
        if step_of(path) > step:
            assert path.read_bytes() == content
    assert (kept / "stats.csv").read_bytes() == rows
    assert ferry(26_000, resume=True).behavior("Ferry").step >= 26_000


def test_there_is_no_going_back_to_a_checkpoint_that_does_not_exist(ferry):
    folder = ferry(100).folder
    with pytest.raises(CorralError, match="has no best checkpoint"):
        rewind(folder, "best")
    with pytest.raises(CorralError, match="has no checkpoint up to step 50"):
        rewind(folder, 50)


def test_a_behavior_that_sat_a_run_out_keeps_its_skill(ferry, monkeypatch, tmp_path, caplog):
    caplog.set_level("INFO")
    first = find_checkpoints(ferry(100).folder.behavior("Ferry"))[-1]
    options = {"run_id": "b", "initialize_from": "ppo"}
    train(slider_settings(monkeypatch, tmp_path, {"max_steps": 0}, options))
    ferry(0, run_id="c", initialize_from="b")
    assert f"Initializing Ferry from {first}" in caplog.text


def test_policies_are_kept_by_skill_over_a_resume_and_exported(monkeypatch, tmp_path, commands):
    slow = {"hyperparameters": {"batch_size": 256, "buffer_size": 512, "learning_rate": 0.001}}
    train(slider_settings(monkeypatch, tmp_path, slow | {"max_steps": 6000}))
    run = train(
        slider_settings(monkeypatch, tmp_path, slow | {"max_steps": 30_000}, {"resume": True})
    )
    directory = run.folder.behavior("Slider")
    kept = StoredRun(run.folder.path).skill_levels("Slider")
    levels = kept.scored
    assert len(levels) == 1 + len(find_checkpoints(directory, by_skill=True)) - len(kept.early) == 8
    assert levels[0].metadata.score.mean < 0 < 0.7 < levels[-1].metadata.score.mean
    shares = skill_shares(levels)
    assert max(high - low for low, high in pairwise(shares)) < 0.3

    commands.succeed("export", run.folder.path, "--skill", 0, "--skill", 0.5, "--output", "Models")
    easy, normal = (
        ModelInfo.read_from(onnx.load(tmp_path / f"Models/Slider-skill{percent}.onnx")).score
        for percent in (0, 50)
    )
    assert (normal - easy) / (levels[-1].metadata.score.mean - easy) == pytest.approx(0.5, abs=0.15)

    train(slider_settings(monkeypatch, tmp_path, {"max_steps": 0}, {"force": True}))
    assert not find_checkpoints(directory, by_skill=True)


@pytest.mark.many_commands
def test_the_editor_loop_saves_at_stop_and_follows_a_change(commands, tmp_path):
    port = free_port()
    model = tmp_path / "Assets/Models/Slider.onnx"
    model.parent.mkdir(parents=True)
    model.write_bytes(b"placed by hand")
    (tmp_path / "config.yaml").write_text(ENDLESS)
    script = (
        "import corral.__main__ as m, workers.envs.unity.environment as e; "
        f"e.EDITOR_PORT = {port}; m.main()"
    )

    def start():
        flags = "--stay-open", "--export-to", "Assets/Models", "--run-id", "tag"
        started = commands.start(
            "train", "config.yaml", *flags, program=[sys.executable, "-c", script]
        )
        started.wait_to_say("Press Play")
        return started

    def exported():
        return None if model.stat().st_size < 99 else ModelInfo.read_from(onnx.load(model))

    def start_editor(size):
        program = [sys.executable, "-m", "tests.support.slider_scene", "--frame-rate", "80"]
        return commands.start(
            "--mlagents-port",
            port,
            "--size",
            size,
            program=program,
            environ={"PYTHONPATH": str(ROOT)},
        )

    def play(started, size, run_id, until_step):
        editor = start_editor(size)
        started.wait_to_say(rf"(?s)Results: \S*{run_id}\. .*Step: {until_step}\.")
        editor.press_ctrl_c()
        editor.finish()

        def late_enough_export():
            info = exported()
            if info and info.run == run_id and info.step >= until_step:
                return info
            return None

        return started.wait_for(late_enough_export)

    started = start()
    first = play(started, 2, "tag", 3000)
    second = play(started, 2, "tag", (first.step // 1000 + 3) * 1000)
    assert second.sensor_names == ["VectorSensor_size2"]
    assert play(started, 3, "tag-2", 2000).sensor_names == ["VectorSensor_size3"]
    started.press_ctrl_c()
    assert (started.finish(), "[WARNING]" in started.output) == (0, False), started.output
    result = json.loads((tmp_path / "results/tag/result.json").read_text())
    assert result["stopped_by"] == "scene_changed"
    backup = tmp_path / "results/tag/earlier-results/export-to-1/Slider.onnx"
    assert backup.read_bytes() == b"placed by hand"

    started = start()  # the next day, with the scene changed overnight
    play(started, 4, "tag-3", 2000)
    assert "was 'VectorSensor_size3'" in started.output

    crashing = start_editor(4)
    started.wait_to_say(r"(?s)tag-3\. .*Step: 5000\.")
    crashing.process.kill()
    play(started, 5, "tag-4", 1000)
    started.press_ctrl_c()
    assert (started.finish(), "refused" in started.output) == (0, False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--stay-open", "--env", "builtin:ball"], "is for the Editor"),
        (["--stay-open", "--force"], "Give only one"),
        (["--resume-from", "best", "--env", "builtin:ball"], "no run to resume"),
        (["--export-to", "Assets/Models", "--env", "builtin:ball"], "there is no folder"),
        (["--keep-lesson"], "need --initialize-from"),
        (["--initialize-from", "a", "--changed-at", "2"], "should be like VectorSensor:2"),
    ],
)
def test_flags_that_cannot_work_are_refused(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(cli, ["train", *flags], obj={})
    assert (result.exit_code, message in result.output) == (1, True), result.output


def test_a_student_learns_from_its_teacher_and_then_without_it(commands, tmp_path):
    teacher = train(shipped_settings(tmp_path, "builtin:signpost", {"max_steps": 50_000})).folder
    flags = "--env", "builtin:signpost", "--num-workers", 0, "--policy-lag", 0, "--seed", 1
    output = commands.succeed(
        "distill", "results/ppo", "--hidden-units", 12, "--max-steps", 8000, *flags
    )
    returns = next(line for line in output.splitlines() if line.startswith("mean return"))
    taught, learned = map(float, re.findall(r"(\S+) \(95%", returns))
    assert learned > taught - 0.15 > 0.6
    assert "teacher" in commands.succeed("compare", "results/ppo", "results/ppo-small")

    code, output = commands.run(
        "distill", "results/ppo", "--hidden-units", 4, "--run-id", "ppo", "--force", *flags
    )
    assert (code, "part of this very run" in output) == (1, True)

    shutil.rmtree(teacher.path)
    longer = "--set", "behaviors.Signpost.max_steps=12000", "--target-reward", 99
    commands.succeed("train", "--resume", "--run-id", "ppo-small", *longer, *flags)
    result = json.loads((tmp_path / "results/ppo-small/result.json").read_text())
    assert result["behaviors"]["Signpost"]["step"] >= 12_000
    assert result["behaviors"]["Signpost"]["mean_reward"] > 0.6
