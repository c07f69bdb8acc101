"""Whole runs of a scene with one mistake each."""

import csv
import json
from dataclasses import asdict

import pytest
from click.testing import CliRunner
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from corral.cli.main import cli
from corral.hub.public_copy import write_public_copy
from tests.support.in_process import running, train
from tests.support.slider import slider_settings
from tests.support.slider_scene import EYE
from trainer_service.core.specs import ActionSpec, ObservationSpec
from trainer_service.stats.prometheus import RunCollector

pytestmark = pytest.mark.slow

BLANK_CAMERA = ObservationSpec("Blank", (3, 4, 4), is_8_bit=True)
DISCRETE = ActionSpec(0, (3,))
SAC = {"trainer_type": "sac", "hyperparameters": {"steps_per_update": 25, "batch_size": 32}}
MISTAKES = {
    "no reward": ("no-reward", 22_000, {"reward_scale": 0}, "AddReward"),
    "offset": ("observation-scale", 3000, {"offset": 300}, "`normalize: true`"),
    "blind": ("constant-observation", 4000, {"sensors": (BLANK_CAMERA, EYE)}, "'Blank'"),
    "large rewards": ("reward-scale", 3000, {"reward_scale": 1e4}, "`strength: 0.0001`"),
    "small rewards": ("reward-scale", 12_000, {"reward_scale": 1e-3}, "`strength: 1000`"),
    "endless": (
        "endless-episodes",
        27_000,
        {"can_end": False, "max_episode_steps": 1e9},
        "Max Step",
    ),
    "idle": ("no-progress", 44_000, {"speed": 0}, "do not seem to affect"),
}


def warnings_of(run):
    findings = run.behavior("Slider").findings
    return {each.code: each.message for each in findings if each.severity == "warning"}


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize(
    ("behavior", "actions"), [({}, None), pytest.param(SAC, DISCRETE, marks=pytest.mark.long)]
)
def test_a_mistake_gets_its_warning_once(monkeypatch, tmp_path, caplog, mistake, behavior, actions):
    code, steps, scene, words = MISTAKES[mistake]
    behavior = behavior | {"max_steps": steps}
    run = train(slider_settings(monkeypatch, tmp_path, behavior, actions=actions, **scene))
    assert words in warnings_of(run)[code]
    assert sum(f"[{code}]" in r.message and r.levelname == "WARNING" for r in caplog.records) == 1


@pytest.mark.parametrize(
    ("scene", "cure"),
    [
        ({}, {}),
        ({"offset": 300}, {"network_settings": {"hidden_units": 32, "normalize": True}}),
        ({"reward_scale": 1e4}, {"reward_signals": {"extrinsic": {"strength": 1e-4}}}),
    ],
)
def test_a_sound_or_cured_run_learns_without_a_warning(monkeypatch, tmp_path, caplog, scene, cure):
    run = train(slider_settings(monkeypatch, tmp_path, cure | {"max_steps": 44_000}, **scene))
    assert run.behavior("Slider").mean_reward > 0.7 * scene.get("reward_scale", 1)
    assert "WARNING" not in caplog.text


def test_findings_and_tables_reach_every_output(monkeypatch, tmp_path):
    scene = {"sensors": (BLANK_CAMERA, EYE), "actions": ActionSpec(1, (3,))}
    sizes = {"batch_size": 256, "buffer_size": 1024, "learning_rate_schedule": "constant"}
    behavior = {"max_steps": 6000, "hyperparameters": sizes}
    settings = slider_settings(monkeypatch, tmp_path, behavior, **scene)
    with running(settings, lockstep=True) as run, run.client() as client:
        run.wait_for(run.learner.outcome.is_over.is_set)
        live = client.stats().behaviors["Slider"]
        learner = run.learner
        metrics = RunCollector(learner.stats, learner.list_workers, dict).collect()
    (finding,) = live.findings
    assert live.sensors == run.behavior("Slider").sensors
    assert live.branches[0].taken
    assert 0 < live.statistics["Policy/Approximate KL"] < 1
    (sample,) = next(each for each in metrics if each.name == "corral_finding").samples
    assert sample.labels["code"] == finding.code == "constant-observation"
    result = json.loads(run.folder.result.read_text())
    assert result["behaviors"]["Slider"]["findings"] == [asdict(finding)]

    report = CliRunner().invoke(cli, ["diagnose", str(run.folder.path)]).output
    for words in ("Warning [constant-observation]", EYE.name, "at -1 or 1", "Clip Fraction"):
        assert words in report
    tags = {row[3] for row in csv.reader(run.folder.stats_csv.read_text().splitlines())}
    assert {"Sensors/Blank/Max", "Actions/Branch 0 Choice 2/Taken", "Policy/Gradient Norm"} < tags

    def event_values(folder):
        (events,) = folder.glob("Slider/events.*")
        return [v for e in LegacyEventFileLoader(str(events)).Load() for v in e.summary.value]

    values = event_values(run.folder.path)
    assert [(v.tag, v.image.width) for v in values if v.image.width] == [("Sensors/Blank", 19)]
    assert any(b"batch_size" in v.metadata.plugin_data.content for v in values)
    write_public_copy(run.folder.path, tmp_path / "public", "user/model")
    assert not any(value.image.width for value in event_values(tmp_path / "public"))
