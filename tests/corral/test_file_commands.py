"""`check`, `inspect` and `export`, and the files that `train` looks at before it starts."""

import subprocess
import sys

import pytest
import torch
import yaml

from corral.cli.commands.models.export import export
from tests.support.data import MEMORY
from tests.support.demos import record, write_demo
from tests.support.in_process import run_settings, train
from trainer_service.core.errors import CorralError
from trainer_service.core.specs import ActionSpec
from trainer_service.runs.checkpoint import read_checkpoint, write_checkpoint

BIAS = "policy.trunk.body.layers.0.bias"
IMITATOR = (
    "behaviors:\n  A:\n    max_steps: 5e6\n    behavioral_cloning:\n      demo_path: a.demo\n"
)


def corral(folder, *arguments):
    """Return the result, with the names of the modules that it imported."""
    command = [sys.executable, "-X", "importtime", "-m", "corral", *map(str, arguments)]
    result = subprocess.run(
        command, cwd=folder, capture_output=True, encoding="utf-8", errors="replace", check=False
    )
    lines = result.stderr.splitlines(keepends=True)
    result.imported = {line.split()[-1] for line in lines if line.startswith("import time:")}
    result.stderr = "".join(line for line in lines if not line.startswith("import time:"))
    assert "Traceback" not in result.stderr
    return result


def light(folder, *arguments):
    result = corral(folder, *arguments)
    assert "click" in result.imported
    assert not {"torch", "ray", "gymnasium"} & result.imported
    return result


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    behavior = {"network_settings": {"hidden_units": 8, "memory": MEMORY}, "max_steps": 1500}
    behavior |= {"checkpoint_interval": 700, "reward_signals": {"extrinsic": {}, "rnd": {}}}
    settings = run_settings(
        tmp_path_factory.mktemp("run"), {"env_path": "builtin:orchard"}, behavior
    )
    return train(settings).folder.path


def test_check_prints_only_settings_on_standard_output_and_warns_of_what_train_would_refuse(
    tmp_path,
):
    (tmp_path / "c.yaml").write_text(
        IMITATOR + "  B: {trainer_type: sac, self_play: {window: 3}}\n  C: {init_path: C.pt}\n"
        "stats_writers: {wanbd: {}}"
    )
    result = light(tmp_path, "check", "c.yaml")
    assert result.returncode == 0
    first, second, _ = yaml.safe_load(result.stdout)["behaviors"].values()
    assert (first["max_steps"], second["hyperparameters"]["tau"]) == (5_000_000, 0.005)
    missing, plugin = result.stderr.splitlines()
    assert "No stats writer 'wanbd' is installed here" in plugin
    assert (
        "c.yaml:5: behaviors.A.behavioral_cloning.demo_path: There is no demonstration" in missing
    )
    assert [path.name for path in tmp_path.iterdir()] == ["c.yaml"]


def test_check_prints_any_text_visibly_and_so_that_it_reads_back_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")
    paths = {"A\xa0": "a\u3000b.demo", "Bär": "\x1b[2J\u202e", "\u2028C": "録画"}
    behaviors = {name: {"init_path": path} for name, path in paths.items()}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump({"behaviors": behaviors}))
    printed = light(tmp_path, "check", "c.yaml").stdout
    found = yaml.safe_load(printed)["behaviors"]
    assert {name: behavior["init_path"] for name, behavior in found.items()} == paths
    assert printed.replace("\n", "").isprintable()
    assert "Bär:" in printed
    assert "init_path: 録画" in printed


def test_check_fails_on_a_mistake(tmp_path):
    (tmp_path / "c.yaml").write_text(IMITATOR.replace("max_steps", "max_step"))
    result = light(tmp_path, "check", "c.yaml")
    assert (result.returncode, result.stdout) == (1, "")
    assert "c.yaml:3: behaviors.A.max_step: unknown key" in result.stderr


def test_train_refuses_a_missing_demo_before_it_starts_anything(tmp_path):
    (tmp_path / "c.yaml").write_text(IMITATOR)
    result = light(tmp_path, "train", "c.yaml", "--env", "builtin:ferry")
    assert result.returncode == 1
    assert "c.yaml:5: behaviors.A.behavioral_cloning.demo_path: There is no" in result.stderr
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(("scene", "code"), [("ferry", 0), ("ball", 1)])
def test_another_behaviors_obstacle_stops_a_run_only_if_it_appears(tmp_path, scene, code):
    (tmp_path / "c.yaml").write_text(
        "behaviors: {Ferry: {max_steps: 1}, Ball: {behavioral_cloning: {demo_path: gone.demo}}}"
    )
    result = corral(tmp_path, "train", "c.yaml", "--env", f"builtin:{scene}", "--num-workers", 0)
    assert "The run will stop if" in result.stdout
    assert (result.returncode, "gone.demo" in result.stderr) == (code, bool(code))


def test_inspect_describes_a_demo(tmp_path):
    records = [record(0, [0], [0]), record(0, [0.5], [2], reward=3, done=True)] * 2
    write_demo(tmp_path / "a.demo", records, ActionSpec(1, (4,)), is_closed=False)
    assert light(tmp_path, "inspect", "a.demo").stdout.splitlines() == [
        "demonstration   Expert",
        "behavior        Agent",
        "sensors         0: [1] s1",
        "actions         continuous actions [1], discrete branches [4]",
        "                branch 0 chose 2 (2x)",
        "                continuous from 0.5 to 0.5",
        "steps           2, in 2 episode(s)",
        "mean reward     3",
        "warning         a.demo was cut short, as by a crash, after 4 records.",
    ]


def test_inspect_describes_a_checkpoint_and_a_model(run):
    checkpoint = light(run, "inspect", next(run.glob("*/*[0-9].safetensors"))).stdout
    for fact in ("Orchard", "0: [3, 24, 24] 8-bit camera", "hidden_units: 8", "extrinsic, rnd"):
        assert fact in checkpoint
    model = light(run, "inspect", "Orchard.onnx").stdout
    for fact in ("obs_0: float [batch, 3, 24, 24]", "memory_size: float [1] = 6", "LSTM"):
        assert fact in model


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.onnx", "not an ONNX model"),
        ("a.demo", "not a demonstration"),
        ("a.safetensors", "a.safetensors is damaged"),
        ("a.yaml", "use `corral check`"),
    ],
)
def test_inspect_refuses_a_file_that_is_not_what_it_seems(tmp_path, name, message):
    (tmp_path / name).write_text("Something else altogether, and long enough to have a header.")
    result = light(tmp_path, "inspect", name)
    assert (result.returncode, message in result.stderr) == (1, True)


def test_export_writes_the_very_model_that_training_did(run, tmp_path):
    model = run / "Orchard.onnx"
    expected = model.read_bytes()
    model.write_bytes(b"lost")
    assert corral(tmp_path, "export", run).returncode == 0
    assert model.read_bytes() == expected

    older = min(
        run.glob("*/*[0-9].safetensors"), key=lambda path: int(path.stem.rpartition("-")[2])
    )
    assert corral(tmp_path, "export", older, "--output", "out").returncode == 0
    exported = (tmp_path / "out" / f"{older.stem}.onnx").read_bytes()
    assert exported == older.with_suffix(".onnx").read_bytes() != expected


@pytest.mark.parametrize("replacement", [{}, {BIAS: torch.zeros(1)}], ids=["absent", "misshapen"])
def test_export_names_the_tensor_that_a_checkpoint_lacks(run, tmp_path, replacement):
    whole = read_checkpoint(next(run.glob("*/*[0-9].safetensors")))
    damaged = tmp_path / "a.safetensors"
    state = {name: tensor for name, tensor in whole.tensors.items() if name != BIAS}
    state |= {name: tensor.numpy() for name, tensor in replacement.items()}
    write_checkpoint(whole._replace(path=damaged, tensors=state))
    with pytest.raises(CorralError, match=rf"lacks the tensor {BIAS} of shape \[8\]"):
        export.main([str(damaged)], standalone_mode=False, obj={})


def test_export_says_when_a_folder_is_no_run(run):
    result = light(run.parent, "export", ".")
    assert (result.returncode, "has no checkpoints" in result.stderr) == (1, True)
