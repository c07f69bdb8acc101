import os

import pytest

from trainer_service.config.run import CheckpointSettings, RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.output.files import write_atomically
from trainer_service.runs.run_folder import RunFolder


@pytest.fixture
def folder(tmp_path):
    return RunFolder(tmp_path, "my run ü")


@pytest.fixture
def model(folder):
    with folder.claim(CheckpointSettings()):
        write_atomically(folder.behavior("A") / "A-1.onnx", b"model")
    return folder.behavior("A") / "A-1.onnx"


def claim(folder, **options):
    settings = RunSettings(checkpoint_settings=options)
    with folder.claim(settings.checkpoint_settings):
        folder.begin(settings)
        return sorted(path.name for path in folder.path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "already exists"), ({"inference": True, "force": True}, "add --resume")],
)
def test_an_existing_run_is_protected(folder, model, options, message):
    with pytest.raises(CorralError, match=message):
        claim(folder, **options)
    assert model.exists()


def test_force_replaces_a_run_unless_it_is_resumed(folder, model):
    assert claim(folder, force=True, resume=True) == ["A", "configuration.yaml", "run_logs"]
    assert claim(folder, force=True) == ["configuration.yaml", "run_logs"]
    assert "force: false" in folder.configuration.read_text(), "reusing it must delete nothing"


def test_force_spares_a_folder_that_is_not_a_run(folder):
    write_atomically(folder.path / "thesis.tex", b"")
    with pytest.raises(CorralError, match="is not a run"):
        claim(folder, force=True)


def test_a_live_run_cannot_be_forced(folder, model):
    with folder.claim(CheckpointSettings(resume=True)), pytest.raises(CorralError, match="running"):
        claim(folder, force=True)
    assert model.exists()


def test_a_run_that_failed_before_training_does_not_use_up_its_id(folder):
    with folder.claim(CheckpointSettings()):
        pass
    assert claim(folder) == ["configuration.yaml", "run_logs"]


def test_a_missing_run_cannot_be_resumed(folder):
    with pytest.raises(CorralError, match="no run to resume"):
        claim(folder, resume=True)


@pytest.mark.parametrize("run_id", ["", ".", "..", "a/../../b", "/tmp/a"])
def test_a_run_id_cannot_leave_the_results_folder(tmp_path, run_id):
    with pytest.raises(CorralError, match="inside the results folder"):
        RunFolder(tmp_path, run_id)


@pytest.mark.parametrize("name", ["", "..", "../A", "/A", "a\\b", "a\0", "run_logs", "a" * 300])
def test_a_behavior_name_cannot_leave_the_runs_folder(folder, name):
    with pytest.raises(CorralError, match="cannot name a results folder"):
        folder.model(name)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(model, monkeypatch):
    def full_disk(_descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_atomically(model, b"newer")
    assert [path.read_bytes() for path in model.parent.iterdir()] == [b"model"]


def test_resuming_does_not_make_a_folder_a_run_that_force_may_delete(folder):
    write_atomically(folder.path / "thesis.tex", b"")
    for option, message in (("resume", "no run to resume"), ("force", "is not a run")):
        with pytest.raises(CorralError, match=message):
            claim(folder, **{option: True})


def test_force_spares_a_run_that_holds_another(folder, model):
    claim(RunFolder(folder.path, "group/inner"))
    with pytest.raises(CorralError, match="holds another run"):
        claim(folder, force=True)


def test_a_full_disk_stops_a_new_run_and_not_a_resumed_one(folder, model, monkeypatch, caplog):
    def full_disk(_descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    claim(folder, resume=True)
    assert "up to date: No space" in caplog.text
    with pytest.raises(CorralError, match="No space"):
        claim(folder, force=True)
