"""What goes into a job's package."""

import io
import os
import zipfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from corral.cluster import package, shipping
from corral.cluster.jobs import Node
from corral.cluster.package import PackageTooLargeError, temporary_package
from corral.cluster.results import JobRecord, find_results_node, remote_results_dir
from tests.support.data import make_spec
from tests.support.demos import record, write_demo
from tests.support.in_process import run_settings
from tests.support.processes import ROOT, home_at, write_script
from trainer_service.core.errors import CorralError
from trainer_service.runs.stored_run import StoredRun
from trainer_service.transport.tokens import new_token


def test_a_build_goes_with_its_data_and_without_what_is_private(tmp_path):
    build = write_script(tmp_path / "Game.x86_64", ["true"])
    names = (
        "Game_Data/results/licence.key",
        "Game_BurstDebugInformation_DoNotShip/a",
        ".git/HEAD",
        "secret",
        "key.pem",
    )
    for name in (*names, "results/old/Ball.onnx"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")
    (tmp_path / "copied").write_text(new_token() + "\n")
    (tmp_path / ".gitignore").write_text("*")
    with suppress(OSError):  # Windows needs a privilege for links.
        (tmp_path / "Game_Data/loop").symlink_to(tmp_path)
    with temporary_package() as job:
        assert shipping.ship_build(job, build, [tmp_path / "secret"]) == "build/Game.x86_64"
        shipped = zipfile.ZipFile(io.BytesIO(job.finish().read_bytes())).namelist()
    assert [n for n in shipped if n.startswith("build")] == [
        "build/Game.x86_64",
        "build/Game_Data/results/licence.key",
    ]
    # On Windows every file counts as executable.
    assert job.executables[: 1 if os.name == "nt" else None] == ["build/Game.x86_64"]
    assert {"corral/__main__.py", "workers/scenes/ball.yaml"} < set(shipped)


def test_the_limit_is_on_the_compressed_size(tmp_path, monkeypatch):
    monkeypatch.setattr(package, "MAX_BYTES", 4 << 20)
    build = write_script(tmp_path / "Game.x86_64", ["true"])
    (tmp_path / "zeros").write_bytes(bytes(20 << 20))
    with temporary_package() as job:
        shipping.ship_build(job, build, [])
        assert job.finish().stat().st_size < 1 << 20
    (tmp_path / "noise").write_bytes(os.urandom(4 << 20))
    with (
        temporary_package() as job,
        pytest.raises(PackageTooLargeError, match="noise, the job is over Ray's limit"),
    ):
        shipping.ship_build(job, build, [])


def test_a_home_folder_is_never_shipped(tmp_path, monkeypatch):
    for name, value in home_at(tmp_path).items():
        monkeypatch.setenv(name, value)
    with temporary_package() as job, pytest.raises(CorralError, match="move it out of"):
        shipping.ship_build(job, write_script(tmp_path / "Game.x86_64", ["true"]), [])


def test_only_an_absolute_path_can_mean_a_build_on_the_nodes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert shipping.find_local_build("/builds/Game.x86_64") is None
    with pytest.raises(CorralError, match="no Unity build"):
        shipping.find_local_build("Typo.x86_64")
    Path("Game.exe").touch()
    with pytest.raises(CorralError, match="is for Windows, not for Linux"):
        shipping.find_local_build(str(tmp_path / "Game.exe"))


def test_the_settings_point_at_the_shipped_demos(tmp_path):
    for name in ("a.demo", "b.demo"):
        write_demo(tmp_path / name, [record(n, [0.5]) for n in range(3)], make_spec().actions)
    (tmp_path / "notes.txt").touch()
    own = {
        "behavioral_cloning": {"demo_path": tmp_path},
        "reward_signals": {"gail": {"demo_path": tmp_path}},
    }
    with temporary_package() as job:
        shipping.ship_settings(job, run_settings(tmp_path, behavior=own), "builtin:ball")
        shipped = zipfile.ZipFile(io.BytesIO(job.finish().read_bytes()))
        behavior = yaml.safe_load(shipped.read(shipping.CONFIG))["default_settings"]
    assert [n for n in shipped.namelist() if n.startswith("inputs")] == [
        "inputs/0/a.demo",
        "inputs/0/b.demo",
    ]
    assert behavior["behavioral_cloning"]["demo_path"] == "inputs/0"
    assert behavior["reward_signals"]["gail"]["demo_path"] == "inputs/0"


def test_of_an_opponents_run_only_the_models_are_shipped(tmp_path):
    run = ROOT / "tests/fixtures/mlagents"
    own = {"self_play": {"opponents": [run, run / "Ferry.onnx"]}}
    with temporary_package() as job:
        shipping.ship_settings(job, run_settings(tmp_path, behavior=own), "builtin:ball")
        zipfile.ZipFile(job.finish()).extractall(tmp_path)
    behavior = yaml.safe_load((tmp_path / shipping.CONFIG).read_text())["default_settings"]
    folder, file = (tmp_path / each for each in behavior["self_play"]["opponents"])
    assert StoredRun(folder).model_for("Ferry").read_bytes() == file.read_bytes()
    assert not list(tmp_path.rglob("*.pt"))


@pytest.mark.parametrize(
    ("given", "there"), [("results", "~/results"), ("~/a b", "~/a b"), ("/mnt/runs", "/mnt/runs")]
)
def test_results_are_never_in_the_jobs_working_folder(tmp_path, given, there):
    settings = run_settings(tmp_path, options={"results_dir": given})
    assert str(remote_results_dir(settings.checkpoint_settings)) == there


@pytest.mark.parametrize(
    ("tried", "expected"), [("BA", "A"), ("AB", "A"), ("XB", "B"), ("X", None), ("", None)]
)
def test_a_job_that_failed_on_another_node_does_not_hide_the_results(tried, expected):
    cluster = SimpleNamespace(
        nodes=lambda: [Node("A", {}), Node("B", {})],
        run_node_task=lambda *_, node: [{"has_file": node == "A"}],
    )
    jobs = [JobRecord("job", "run", "~/run", node, is_live=False) for node in tried]
    assert find_results_node(cluster, jobs, "~/run") == expected
