"""Going on from files that ML-Agents 1.1.0 has saved."""

import json
import os
import shutil

import numpy as np
import pytest
import torch

from tests.support.data import make_optimizer, make_settings, random_readings
from tests.support.in_process import SMALL, run_settings, train
from tests.support.processes import ROOT
from tests.support.restoring import assert_alike, features, initialize
from trainer_service.core.errors import CorralError
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from trainer_service.policy.export.unity import export_onnx
from trainer_service.restore.mlagents_weights import read_mlagents_checkpoint
from trainer_service.restore.tensors import initialize_from
from trainer_service.runs.checkpoint import read_newest
from workers.rollout.inference import open_session

SAVED = ROOT / "tests/fixtures/mlagents"
CASES = json.loads((SAVED / "cases.json").read_text())
FERRY = CASES["Ferry"]["settings"]


def compare_with_their_model(name, case, folder):
    sensors = (
        ObservationSpec("", tuple(shape), i == case.get("goal"))
        for i, shape in enumerate(case["sensors"])
    )
    spec = BehaviorSpec(
        name, tuple(sensors), ActionSpec(case["continuous"], tuple(case["branches"]))
    )
    optimizer = make_optimizer(spec, make_settings(**case["settings"]))
    path = folder / name
    step, tensors = read_mlagents_checkpoint(path / "checkpoint.pt", optimizer.state())
    initialize_from(path, tensors, optimizer.state())

    rng = np.random.default_rng(0)
    rows = 64
    inputs = {f"obs_{i}": each for i, each in enumerate(random_readings(spec, rows, rng))}
    inputs["action_masks"] = np.ones((rows, spec.actions.choices), np.float32)
    inputs["action_masks"][::2, :1] = 0
    inputs["recurrent_in"] = rng.normal(size=(rows, 1, optimizer.policy.settings.memory_size))
    found = []
    for model in (export_onnx(optimizer.policy), (folder / f"{name}.onnx").read_bytes()):
        session = open_session(model, {})
        feed = {port.name: inputs[port.name].astype("f4") for port in session.get_inputs()}
        names = [p.name for p in session.get_outputs() if p.name.startswith(("determ", "recur"))]
        found.append(dict(zip(names, session.run(names, feed), strict=True)))
    ours, theirs = found
    if optimizer.policy.settings.squashed:  # Theirs leaves the tanh out of this output.
        key = "deterministic_continuous_actions"
        theirs[key] = np.tanh(theirs[key])
    assert (step, ours.keys()) == (1000, theirs.keys())
    for key, expected in theirs.items():
        assert len(np.unique(expected)) > 1
        np.testing.assert_allclose(ours[key], expected, atol=2e-5)
    return optimizer


@pytest.mark.parametrize("name", CASES)
def test_every_part_is_taken_and_the_policy_gives_the_outputs_of_their_model(name, caplog):
    compare_with_their_model(name, CASES[name], SAVED)
    assert not caplog.text


@pytest.fixture
def their_run(tmp_path):
    run = tmp_path / "results/theirs"
    shutil.copytree(SAVED / "Ferry", run / "Ferry")
    shutil.copy(run / "Ferry/checkpoint.pt", run / "Ferry/Ferry-1000.pt")
    for place in ("Ferry.onnx", "Ferry/Ferry-1000.onnx"):
        shutil.copy(SAVED / "Ferry.onnx", run / place)
    (run / "run_logs").mkdir()
    (run / "run_logs/training_status.json").write_text('{"distance": {"lesson_num": 1}}')
    (run / "run_logs/Player-0.log").write_text("theirs")
    (run / "configuration.yaml").write_text("behaviors: {}")
    return run


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_their_run_is_resumed_at_its_step_and_lesson_and_loses_nothing(tmp_path, their_run):
    before = contents(their_run)
    criteria = {"behavior": "Ferry", "threshold": 99}
    lessons = [
        {"name": "a", "value": 1, "completion_criteria": criteria},
        {"name": "b", "value": 2},
    ]

    def resume(max_steps):
        settings = run_settings(
            tmp_path,
            behavior=FERRY | {"max_steps": max_steps, "keep_checkpoints": 1},
            options={"run_id": "theirs", "resume": True},
            environment_parameters={"distance": {"curriculum": lessons}},
        )
        learner = train(settings).learner
        assert learner.outcome.error is None
        return learner.stats()

    stats = resume(1000)
    assert (stats.behaviors["Ferry"].step, stats.lessons) == (1000, {"distance": 1})
    assert read_newest(their_run / "Ferry").tensors["policy.normalizer.sensors.0.count"] == 51
    assert resume(2000).behaviors["Ferry"].policy_version > 0
    assert ".safetensors" not in (their_run / "run_logs/training_status.json").read_text()
    after = contents(their_run) | contents(their_run / "mlagents-backup-1000")
    assert {name: after[name] for name in before} == before
    forced = train(run_settings(tmp_path, options={"run_id": "theirs", "force": True}))
    assert (forced.learner.outcome.error, list(their_run.glob("**/*.pt"))) == (None, [])


@pytest.mark.parametrize("how", ["initialize_from", "init_path"])
def test_a_new_run_starts_from_their_weights_at_step_0(tmp_path, their_run, how):
    behavior = FERRY | {"max_steps": 0}
    options = {"initialize_from": "theirs"}
    if how == "init_path":
        behavior = behavior | {"init_path": their_run / "Ferry/Ferry-1000.pt"}
        options = {}
    run = train(run_settings(tmp_path, behavior=behavior, options=options))
    _, metadata, tensors, *_ = read_newest(run.folder.behavior("Ferry"))
    theirs = torch.load(their_run / "Ferry/checkpoint.pt", weights_only=True)["Optimizer:critic"]
    assert metadata.step == 0
    expected = theirs["value_heads.value_heads.rnd.weight"]
    np.testing.assert_array_equal(tensors["critic.heads.rnd.weight"], expected)


def test_another_network_is_not_resumed(tmp_path, their_run):
    settings = run_settings(tmp_path, behavior=SMALL, options={"run_id": "theirs", "resume": True})
    assert "does not fit this run, first at policy." in str(train(settings).learner.outcome.error)
    assert (their_run / "configuration.yaml").read_text() == "behaviors: {}"


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("fault", ["code", "cut short", "empty", "other tensors", "NaN"])
def test_a_bad_file_is_refused_and_never_run(tmp_path, fault):
    path = tmp_path / "bad.pt"
    good = SAVED / "Ferry/checkpoint.pt"
    modules = torch.load(good, weights_only=True)
    modules["Policy"]["action_model._continuous_distribution.mu.bias"][0] = torch.nan
    saved = {"code": MakesAFolder(tmp_path / "ran"), "other tensors": torch.ones(2), "NaN": modules}
    torch.save(saved.get(fault), path)
    if fault not in saved:
        path.write_bytes(good.read_bytes()[: 0 if fault == "empty" else 9999])
    with pytest.raises(CorralError, match="holds NaN" if fault == "NaN" else "is damaged, holds"):
        read_mlagents_checkpoint(path, {})
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_of_mlagents_0_25_is_refused_as_too_old(tmp_path):
    modules = torch.load(SAVED / "Ferry/checkpoint.pt", weights_only=True)
    policy = modules["Policy"].items()
    modules["Policy"] = {name.replace("_body_endoder", "linear_encoder"): t for name, t in policy}
    torch.save(modules, tmp_path / "checkpoint.pt")
    with pytest.raises(CorralError, match=r"too old: it comes from ML-Agents 0\.25 or earlier"):
        read_mlagents_checkpoint(tmp_path / "checkpoint.pt", {})


def grown_from(name, sensors, folder=SAVED, changed_at=None, more_actions=0):
    """Return their network as it was, and as grown for these sensors."""
    case = CASES[name]
    path = folder / name / "checkpoint.pt"
    before = compare_with_their_model(name, case, SAVED)
    actions = ActionSpec(case["continuous"] + more_actions, tuple(case["branches"]))
    spec = BehaviorSpec(name, tuple(sensors), actions)
    after, _ = initialize(spec, make_settings(**case["settings"]), path, changed_at)
    return before, after, random_readings(spec, 9, np.random.default_rng(0))


def sensor(name, *shape, **traits):
    return ObservationSpec(name, shape, **traits)


# The case, its sensors now, and how to read its old ones from their readings.
GROWN = {
    "entry": ("Ferry", [sensor("A", 5), sensor("B", 2)], lambda r: [r[0][:, :3], r[1]]),
    "sensor": ("Ferry", [sensor("A", 3), sensor("B", 7), sensor("C", 2)], lambda r: r[::2]),
    "stacking": ("Squashed", [sensor("StackingSensor_size3_A", 15)], lambda r: [r[0][:, 10:]]),
    "tag": ("Recurrent", [sensor("RayPerceptionSensor", 6)], lambda r: [np.delete(r[0], 3, 1)]),
    "goal": (
        "Visual",
        [sensor("A", 4), sensor("Camera", 3, 20, 24), sensor("Goal", 3, is_goal=True)],
        lambda r: [r[1], r[2][:, :2]],
    ),
    "feature": (
        "Attention",
        [sensor("A", 4, 5), sensor("B", 6), sensor("C", 2, 6)],
        lambda r: [r[0][:, :, :3], r[1][:, :5], r[2]],
    ),
}


@pytest.mark.parametrize("change", GROWN)
def test_their_checkpoint_grows_and_acts_as_before(change, caplog):
    name, sensors, read_as_before = GROWN[change]
    before, after, readings = grown_from(name, sensors, more_actions=1)
    assert_alike(features(after, readings), features(before, read_as_before(readings)))
    assert "afresh" not in caplog.text


def test_without_their_model_only_a_single_sensor_grows(tmp_path):
    for name in ("Squashed", "Ferry"):
        shutil.copytree(SAVED / name, tmp_path / name)
    before, after, (readings,) = grown_from("Squashed", [sensor("A", 6)], tmp_path)
    assert_alike(features(after, [readings]), features(before, [readings[:, :5]]))
    with pytest.raises(CorralError, match="Copy the model that ML-Agents exported"):
        grown_from("Ferry", GROWN["entry"][1], tmp_path)


def test_it_is_asked_which_of_two_sensors_of_one_shape_is_new():
    sensors = [sensor("A", 5), sensor("B", 5)]
    with pytest.raises(CorralError, match="If 'A' is new: --changed-at A:0-4"):
        grown_from("Squashed", sensors)
    before, after, readings = grown_from("Squashed", sensors, changed_at={"A": set(range(5))})
    assert_alike(features(after, readings), features(before, readings[1:]))


def test_it_is_asked_whether_entries_or_stacked_observations_are_new():
    sensors = [sensor("A", 3), sensor("StackingSensor_size2_B", 4)]
    with pytest.raises(CorralError, match="If it stacked 1 of 2: --changed-at B:0-1"):
        grown_from("Ferry", sensors)
    for positions, kept in (({0, 1}, [2, 3]), ({1}, [0, 2])):
        before, after, (a, b) = grown_from("Ferry", sensors, changed_at={"B": positions})
        assert_alike(features(after, [a, b]), features(before, [a, b[:, kept]]))
