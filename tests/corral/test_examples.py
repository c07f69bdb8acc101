"""The plugins in `examples/`, installed and run as a user would."""

import csv
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import yaml

from tests.support.network import Namespace, can_isolate
from tests.support.processes import ROOT, home_at, make_build
from trainer_service.core import plugins
from trainer_service.core.errors import CorralError
from trainer_service.core.stats.run_stats import Summary
from trainer_service.stats.writer import PluginWriter

CONFIG = """
behaviors:
  Idle:
    max_steps: 5000
    summary_freq: 1000
    hyperparameters: {batch_size: 64, buffer_size: 256, learning_rate: 0.01, beta: 0}
    network_settings: {vis_encode_type: pooled, hidden_units: 8}
    reward_signals: {effort: {strength: 2, free: 0.1}}
env_settings:
  side_channels: {float_properties: {wind: 2.5}}
stats_writers:
  wandb: {mode: offline, project: tests}
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    pip = "-m", "pip", "install", "--no-index", "--no-build-isolation", "--target", folder
    subprocess.run([sys.executable, *pip, ROOT / "examples/plugins"], check=True)
    return {"PYTHONPATH": str(folder), "WANDB_ERROR_REPORTING": "false"}


def isolated(commands):
    return Namespace(commands).prefix if can_isolate() else ()


def test_one_plugin_of_each_kind_serves_a_run(commands, installed, tmp_path):
    (tmp_path / "c.yaml").write_text(CONFIG)
    build = make_build(tmp_path, [sys.executable, "-m", "tests.support.echoing_player"])
    flags = ["--env", build, "--num-workers", 0, "--policy-lag", 0, "--seed", 1]
    output = commands.succeed(
        "train",
        "c.yaml",
        *flags,
        environ=installed | home_at(tmp_path),
        prefix=isolated(commands),
    )
    assert "WARNING]" not in output
    run = tmp_path / "results/ppo"
    with (run / "stats.csv").open() as file:
        values = {(row["tag"], row["step"]): float(row["value"]) for row in csv.DictReader(file)}
    assert values["Properties/wind", "1000"] == 2.5
    assert values["Policy/Effort Reward", "1000"] < 3 * values["Policy/Effort Reward", "5000"] <= 0
    assert "MaxPool" in {node.op_type for node in onnx.load(run / "Idle.onnx").graph.node}
    (log,) = run.glob("run_logs/wandb/offline-run-*/*.wandb")
    assert b"Idle/Policy/Effort Reward" in log.read_bytes()
    saved = yaml.safe_load((run / "configuration.yaml").read_text())
    assert saved["behaviors"]["Idle"]["reward_signals"]["effort"]["free"] == 0.1


def test_a_plugins_settings_are_checked_like_ours(commands, installed, tmp_path):
    (tmp_path / "c.yaml").write_text(CONFIG.replace("free", "fre"))
    code, output = commands.run("check", "c.yaml", environ=installed)
    assert code == 1
    assert "c.yaml:8: behaviors.Idle.reward_signals.effort.fre: unknown key" in output


def test_a_writer_that_is_missing_is_named_and_one_that_fails_only_warns(monkeypatch, caplog):
    with pytest.raises(CorralError, match="No stats writer 'wanbd' is installed"):
        PluginWriter("wanbd", Path(), {}, lambda: False)
    monkeypatch.setattr(plugins.PluginKind, "load", lambda *_: lambda _folder: None)
    with pytest.raises(CorralError, match=r"'broken' cannot start: TypeError.*'option'"):
        PluginWriter("broken", Path(), {"option": 1}, lambda: False)
    writer = PluginWriter("broken", Path(), {}, lambda: False)
    writer.write(Summary("A", 0, 0.0, {}), {})
    writer.close()
    assert "The stats writer 'broken' failed: AttributeError" in caplog.text
