"""Whole runs against players of each package, judged by what the engine would feed the model."""

import json
import logging
import shutil
import zlib

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
from click.testing import CliRunner
from safetensors import safe_open

from corral.cli.main import cli
from tests.support.in_process import lamp_settings, running, train
from tests.support.lamp import readings
from tests.support.processes import ROOT
from trainer_service.config.loading import load_configuration
from trainer_service.runs import checkpoint
from trainer_service.runs.metadata import find_checkpoints, read_metadata

LIT = np.arange(3)


def score(model, sensor, engine="sentis"):
    seen = readings(sensor, LIT)
    if engine == "barracuda":  # It fills a tensor that is stored [B, F, E] by flat index.
        seen = seen.reshape(3, 2, 3).transpose(0, 2, 1).copy()
    inputs = {"obs_0": seen, "action_masks": np.ones((3, 3), np.float32)}
    (chosen,) = onnxruntime.InferenceSession(model).run(["deterministic_discrete_actions"], inputs)
    return np.mean(chosen[:, 0] == LIT)


def trained(tmp_path, *arguments, **options):
    run = train(lamp_settings(tmp_path, *arguments, **options))
    assert run.learner.outcome.error is None
    return run


def stored_checksum(header, tensors):
    """The CRC-32 that every checkpoint format has had."""
    parts = [f"{key}{text}".encode() for key, text in sorted(header.items())]
    parts += [name.encode() + tensors[name].tobytes() for name in sorted(tensors)]
    return f"{zlib.crc32(b''.join(parts)):08x}"


def as_format_1(run):
    """Strip from a run all that format 1 did not store."""
    for path in run.folder.behavior("Lamp").glob("*.safetensors"):
        with safe_open(path, "np") as file:
            header = file.metadata()
        tensors = safetensors.numpy.load_file(path)
        metadata = json.loads(header["corral"])
        metadata |= {"format_version": 1, "merit": metadata.pop("rank")}
        del metadata["spec"]["package"]
        del metadata["spec"]["observations"][0]["is_table"]
        del header["crc32"]
        header["corral"] = json.dumps(metadata)
        header["crc32"] = stored_checksum(header, tensors)
        safetensors.numpy.save_file(tensors, path, header)


@pytest.fixture(autouse=True)
def _log_everything(caplog):
    caplog.set_level(logging.INFO)


@pytest.mark.parametrize(
    ("player", "override", "said"),
    [
        (["--package", "4.0.0"], None, "in hwc order, as package 4.0.0 sends them"),
        (["--package", "4.0.1", "--planar"], None, "in chw order, as package 4.0.1 sends them"),
        (["--package", "4.0.0", "--planar"], "chw", "in chw order, as uncompressed_image_order"),
    ],
)
def test_a_model_sees_images_as_the_engine_feeds_them(tmp_path, caplog, player, override, said):
    env = {"uncompressed_image_order": override}
    run = trained(tmp_path, "--sensor", "image", *player, env=env)
    assert score(run.folder.model("Lamp"), "image") == 1
    assert said in caplog.text


def test_a_run_that_learned_scrambled_images_resumes_and_relearns_them(tmp_path, caplog):
    player = "--sensor", "image", "--package", "4.2.0", "--planar"
    as_format_1(trained(tmp_path, *player, env={"uncompressed_image_order": "hwc"}))
    run = trained(tmp_path, *player, behavior={"max_steps": 7000}, resume=True)
    assert "learned from scrambled images and must relearn them" in caplog.text
    assert "Resuming Lamp from step 3" in caplog.text
    assert "best model's score no longer applies" in caplog.text
    assert score(run.folder.model("Lamp"), "image") == 1
    assert score(run.folder.model("Lamp", best=True), "image") == 1


def test_images_that_were_read_rightly_are_not_relearned(tmp_path, caplog):
    image = ("--sensor", "image")
    short = {"max_steps": 500}
    planar = *image, "--package", "4.0.1", "--planar"
    trained(tmp_path, *image, behavior=short, run_id="upgraded")
    trained(tmp_path, *planar, behavior=short, run_id="upgraded", resume=True)
    as_format_1(trained(tmp_path, *planar, behavior=short, env={"uncompressed_image_order": "chw"}))
    trained(tmp_path, *planar, behavior=short, resume=True)
    assert caplog.text.count("Resuming") >= 2
    assert "relearn" not in caplog.text
    assert "no longer applies" not in caplog.text


def test_a_table_is_learned_with_its_rows_in_order_and_exported_for_either_engine(tmp_path):
    run = trained(tmp_path, "--sensor", "table", "--package", "2.3.0-exp.3")
    model = run.folder.model("Lamp")
    build = str(tmp_path / "Game")
    other = tmp_path / "sentis/Lamp.onnx"
    metadata = read_metadata(find_checkpoints(run.folder.behavior("Lamp"))[-1])
    assert metadata.spec.package.version == "2.3.0-exp.3"

    def corral(*arguments):
        result = CliRunner().invoke(cli, list(map(str, arguments)), obj={})
        assert result.exit_code == 0, result.output
        return result

    assert score(model, "table", "barracuda") == 1
    corral("export", run.folder.path)
    corral("export", run.folder.path, "--engine", "Sentis", "--output", other.parent)
    assert score(model, "table", "barracuda") == score(other, "table", "sentis") == 1
    assert "only Barracuda" in corral("inspect", model).output
    assert "only Sentis" in corral("inspect", other).output
    for file in (model, other):
        played = corral("evaluate", file, "--env", build, "--deterministic", "--json")
        assert json.loads(played.stdout)[0]["return"]["mean"] == 1
        assert ("with --engine barracuda" in played.stderr) == (file == other)


def test_a_table_that_format_1_read_as_a_buffer_resumes_whole(tmp_path, caplog):
    short = {"max_steps": 300}
    first = trained(tmp_path, "--sensor", "buffer", behavior=short)
    as_format_1(first)
    before = checkpoint.read_newest(first.folder.behavior("Lamp"))
    run = trained(tmp_path, "--sensor", "table", "--package", "2.0.1", behavior=short, resume=True)
    after = checkpoint.read_newest(run.folder.behavior("Lamp"))
    np.testing.assert_equal(after.tensors, before.tensors)
    assert "'Eye' is a table, but the checkpoint of Lamp reads it as a buffer" in caplog.text
    assert onnx.load(run.folder.model("Lamp")).graph.node[0].op_type == "Transpose"


def test_package_1_is_told_at_once_how_to_get_a_model_that_loads(tmp_path, caplog):
    trained(tmp_path, "--package", "1.0.8", behavior={"max_steps": 16})
    assert "com.unity.ml-agents 1.0.8, which cannot load" in caplog.text
    assert "Upgrade to 2.0" in caplog.text


def test_a_run_of_format_2_opens_whole(tmp_path, caplog):
    stored = ROOT / "tests/fixtures/format-2"
    shutil.copytree(stored, tmp_path / "format-2")
    player = lamp_settings(tmp_path, "--sensor", "table", "--package", "2.3.0-exp.3")
    flags = {
        "checkpoint_settings": {"results_dir": tmp_path, "resume": True},
        "env_settings": {"env_path": player.env_settings.env_path},
    }
    run = train(load_configuration(stored / "configuration.yaml", flags).settings)
    before, after = (checkpoint.read_newest(each / "Lamp") for each in (stored, run.folder.path))
    assert after.metadata.created > before.metadata.created
    np.testing.assert_equal(after.tensors, before.tensors)
    assert after.history == before.history != []
    for is_best in (False, True):
        assert score(run.folder.model("Lamp", best=is_best), "table", "barracuda") == 1
    (warning,) = (record for record in caplog.records if record.levelno >= logging.WARNING)
    assert "has reached its max_steps" in warning.message


def test_a_resume_leaves_a_model_that_was_exported_for_the_other_engine(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format-2", run := tmp_path / "results/ppo")
    assert CliRunner().invoke(cli, ["export", str(run), "--engine", "sentis"]).exit_code == 0
    flags = {"checkpoint_settings": {"results_dir": run.parent, "run_id": "ppo", "resume": True}}
    with running(load_configuration(run / "configuration.yaml", flags).settings, workers=()):
        assert score(run / "Lamp.onnx", "table", "sentis") == 1
