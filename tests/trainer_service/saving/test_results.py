"""What a run leaves on disk, and starting again from it."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.in_process import run_settings, running, train
from trainer_service.config.network import PolicySettings
from trainer_service.core.errors import CorralError
from trainer_service.policy.policy import Policy
from trainer_service.restore.tensors import initialize_from
from trainer_service.runs.checkpoint import read_checkpoint, write_checkpoint
from trainer_service.runs.metadata import find_checkpoints, read_metadata
from trainer_service.saving import export

HALFWAY = {"behavior": "Ferry", "measure": "progress", "threshold": 0.5}
LESSONS = [
    {"name": "a", "value": 0.25, "completion_criteria": HALFWAY},
    {"name": "b", "value": 0.5},
]
CURRICULUM = {"environment_parameters": {"distance": {"curriculum": LESSONS}}}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    behavior = {"checkpoint_interval": 500, "keep_checkpoints": 2}
    run = train(run_settings(tmp_path_factory.mktemp("first"), behavior=behavior, **CURRICULUM))
    assert run.learner.outcome.error is None
    return run


@pytest.fixture
def again(first_run, tmp_path):
    """Makes settings for a copy of the first run's results."""
    shutil.copytree(first_run.folder.path.parent, tmp_path / "results")
    return lambda behavior=None, **options: run_settings(
        tmp_path, None, behavior, options, **CURRICULUM
    )


def newest(run):
    return find_checkpoints(run.folder.behavior("Ferry"))[-1]


def test_the_folder_is_laid_out_as_by_mlagents(first_run):
    path = first_run.folder.path
    step = first_run.behavior("Ferry").step
    status = json.loads((path / "run_logs/training_status.json").read_text())
    steps = [entry["steps"] for entry in status["Ferry"]["checkpoints"]]
    assert len(steps) == 2
    assert steps[-1] == step >= 3000
    expected = {f"Ferry-{n}.{suffix}" for n in steps for suffix in ("onnx", "safetensors")}
    assert {file.name for file in path.glob("Ferry/Ferry-*[0-9].*")} == expected
    assert status["Ferry"]["final_checkpoint"]["file_path"] == str(path / "Ferry.onnx")
    assert status["distance"] == {"lesson_num": 1}


def test_tensorboard_has_mlagents_tags_at_multiples_of_summary_freq(first_run):
    events = EventAccumulator(str(first_run.folder.behavior("Ferry"))).Reload()
    tags = events.Tags()
    tables = {tag for tag in tags["scalars"] if tag.startswith(("Sensors/", "Actions/"))}
    assert {"Sensors/cargo/Max", "Actions/Continuous 0/Std"} < tables
    assert set(tags["scalars"]) - tables == {
        "Environment/Reward Per Step",
        "Policy/Approximate KL",
        "Policy/Capped Lag Weights",
        "Policy/Clip Fraction",
        "Policy/Epochs",
        "Policy/Explained Variance",
        "Policy/Gradient Norm",
        "Environment/Cumulative Reward",
        "Environment/Episode Length",
        "Environment/Lesson Number/distance",
        "Ferry/Starting Distance",
        "Losses/Policy Loss",
        "Losses/Value Loss",
        "Policy/Beta",
        "Policy/Entropy",
        "Policy/Epsilon",
        "Policy/Extrinsic Reward",
        "Policy/Extrinsic Value Estimate",
        "Policy/Lag",
        "Policy/Learning Rate",
    }
    assert tags["histograms"] == ["Environment/Cumulative Reward_hist"]
    assert tags["tensors"] == ["Hyperparameters/text_summary"]
    lessons = events.Scalars("Environment/Lesson Number/distance")
    assert [(event.step, event.value) for event in lessons] == [(1000, 0), (2000, 1), (3000, 1)]
    distances = events.Scalars("Ferry/Starting Distance")
    assert (distances[0].value, distances[-1].value) == (0.25, 0.5)


def test_the_final_model_is_the_final_checkpoints_policy(first_run):
    description = read_metadata(newest(first_run))
    policy = Policy(description.spec, PolicySettings(**description.settings["network_settings"]))
    state = safetensors.torch.load_file(newest(first_run))
    policy.load_state_dict({name: state[f"policy.{name}"] for name in policy.state_dict()})
    inputs = {"obs_0": torch.eye(3), "obs_1": torch.ones(3, 2), "action_masks": torch.ones(3, 4)}
    session = onnxruntime.InferenceSession(first_run.folder.model("Ferry"))
    (found,) = session.run(
        ["deterministic_continuous_actions"], {name: t.numpy() for name, t in inputs.items()}
    )
    observations = [inputs["obs_0"], inputs["obs_1"]]
    no_memory = torch.zeros(3, 0)
    expected, _ = policy(observations, inputs["action_masks"], no_memory)
    np.testing.assert_allclose(found, expected["continuous"].mean.detach() / 3, atol=1e-6)


def test_resuming_a_finished_run_changes_nothing(first_run, again):
    run = train(again(resume=True))
    assert newest(run).name == newest(first_run).name
    states = (safetensors.torch.load_file(newest(each)) for each in (run, first_run))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert read_metadata(newest(run)).mean_reward is not None


def test_a_resumed_run_goes_on_from_its_step_lesson_and_adam_state(first_run, again):
    run = train(again({"max_steps": 4000, "init_path": "ignored on resume"}, resume=True))
    *earlier, last = run.learner.stats(cursor=0).history
    assert earlier == first_run.learner.stats(cursor=0).history
    assert (last.step, last.scalars["Ferry/Starting Distance"]) == (4000, 0.5)
    assert last.elapsed_s > earlier[-1].elapsed_s
    before = first_run.behavior("Ferry")
    after = run.behavior("Ferry")
    assert after.episodes > read_metadata(newest(first_run)).episodes > 100
    assert after.policy_version > before.policy_version
    adam_steps = [safetensors.torch.load_file(newest(r))["adam.step"] for r in (first_run, run)]
    assert adam_steps[1] > adam_steps[0]
    ledger = after.ledger
    kept = ledger.trained + ledger.buffered + ledger.not_training
    assert ledger.decisions == kept + ledger.discarded["not_in_checkpoint"]


@pytest.mark.parametrize(
    ("behavior", "option", "message"),
    [
        ({"network_settings": {"hidden_units": 8}}, "resume", "hidden_units from 16 to 8.*Restore"),
        ({"init_path": "missing/Ferry"}, "force", "no checkpoint for 'Ferry'"),
    ],
)
def test_a_start_that_fails_loses_nothing(first_run, again, behavior, option, message):
    def contents(folder):
        paths = filter(Path.is_file, folder.rglob("*.*"))
        return {path.name: path.read_bytes() for path in paths}

    settings = again(behavior, **{option: True})
    with pytest.raises(CorralError, match=message):
        raise train(settings).learner.outcome.error
    assert contents(settings.checkpoint_settings.results_dir) == contents(first_run.folder.path)


def test_a_resumed_run_waits_for_an_unfinished_behavior_that_comes_late(first_run, again, caplog):
    caplog.set_level(logging.INFO)
    settings = again(resume=True)
    own = read_checkpoint(newest(first_run))
    unfinished = own.metadata.model_copy(update={"step": 5})
    late = settings.checkpoint_settings.results_dir / "ppo/Late/Late-5.safetensors"
    write_checkpoint(own._replace(path=late, metadata=unfinished))
    with running(settings) as run:
        run.wait_for(lambda: "Ferry has finished, and plays on until Late has too" in caplog.text)
        assert not run.learner.outcome.is_over.is_set()


def test_a_module_that_partly_fits_is_not_loaded_at_all(first_run):
    state = safetensors.torch.load_file(newest(first_run))
    state = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    state["policy.normalizer.sensors.0.mean"] = torch.zeros(99)
    initialize_from(newest(first_run), read_checkpoint(newest(first_run)).tensors, state)
    assert [bool(state[f"policy.normalizer.sensors.{i}.count"]) for i in (0, 1)] == [False, True]


@pytest.mark.parametrize("by_file_name", [False, True])
def test_initialize_from_takes_the_weights_and_starts_at_step_zero(first_run, again, by_file_name):
    source = find_checkpoints(first_run.folder.behavior("Ferry"))[0 if by_file_name else -1]
    behavior = {"max_steps": 0, "init_path": source.name if by_file_name else None}
    run = train(again(behavior, run_id="second", initialize_from="ppo"))
    assert newest(run).name == "Ferry-0.safetensors"
    states = (read_checkpoint(path).tensors for path in (newest(run), source))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_initialize_from_keeps_what_fits_and_names_the_rest(first_run, again, caplog):
    network = {"hidden_units": 16, "normalize": True, "num_layers": 3}
    settings = again(
        {"max_steps": 0, "network_settings": network}, run_id="b", initialize_from="ppo"
    )
    new, old = (safetensors.torch.load_file(newest(r)) for r in (train(settings), first_run))
    assert new["policy.trunk.body.layers.1.weight"].equal(old["policy.trunk.body.layers.1.weight"])
    assert "policy.trunk.body.layers.2" in caplog.text


def test_inference_plays_past_max_steps_and_writes_nothing(again, tmp_path):
    def files():
        paths = (tmp_path / "results").rglob("*.*")
        return {path: path.stat().st_mtime_ns for path in paths if path.is_file()}

    settings = again(resume=True, inference=True)
    before = files()
    with running(settings) as run:
        run.wait_for(lambda: (stats := run.behavior("Ferry")) and stats.step > 6000)
        assert run.learner.stats().state == "inference"
        assert not run.learner.outcome.is_over.is_set()
    assert files() == before


def test_a_failed_export_is_known_at_the_start_and_does_not_end_the_run(
    tmp_path, monkeypatch, caplog
):
    def fail(*_):
        raise RuntimeError("no such operator")

    monkeypatch.setattr(export, "export_onnx", fail)
    with running(run_settings(tmp_path, behavior={"max_steps": 10**9})) as run:
        run.wait_for(lambda: "Cannot export Ferry to ONNX: no such operator" in caplog.text)
        run.wait_for(lambda: run.behavior("Ferry").policy_version > 0)
    assert run.learner.outcome.error is None
    assert read_metadata(newest(run)).policy_version > 0


@pytest.mark.parametrize(
    ("header", "message"),
    [(None, "not a corral checkpoint"), ({"corral": '{"format_version": 99}'}, "a newer corral")],
)
def test_a_foreign_checkpoint_is_named_as_such(tmp_path, header, message):
    safetensors.torch.save_file({"a": torch.ones(1)}, tmp_path / "a.safetensors", header)
    with pytest.raises(CorralError, match=message):
        read_metadata(tmp_path / "a.safetensors")
