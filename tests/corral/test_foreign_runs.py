"""A run's folder that someone has sent launches and imports nothing by itself."""

import shutil
import socket

import pytest
import yaml

from corral.credentials import load_or_create_token
from corral.runtime.request import RunRequest
from corral.runtime.resolution import resolve_run_spec
from tests.support.processes import ROOT, tokens_at
from trainer_service.core.errors import CorralError


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in tokens_at(tmp_path).items():
        monkeypatch.setenv(name, str(value))
    return shutil.copytree(ROOT / "tests/fixtures/format-2", tmp_path / "results/ppo")


def store(run, env_path, *env_args):
    data = yaml.safe_load((run / "configuration.yaml").read_text())
    data["env_settings"] |= {"env_path": env_path, "env_args": list(env_args)}
    (run / "configuration.yaml").write_text(yaml.safe_dump(data))


def resume(run, *assignments, has_workers=True, **flags):
    """Resolve a resume, and keep its record as the run would."""
    request = RunRequest.from_flags(None, assignments, {"resume": True} | flags)
    spec = resolve_run_spec(request, {} if has_workers else None)
    (run / "run_logs/command.json").write_bytes(spec.command)
    return spec.settings.env_settings


@pytest.mark.parametrize("env_path", ["tool.x86_64", "gym:their.module:X-v0"])
@pytest.mark.parametrize("flags", [{}, {"inference": True}, {"auto_resume": True, "resume": None}])
def test_its_program_is_shown_and_asked_for(run, env_path, flags):
    store(run, env_path, "-x")
    with pytest.raises(CorralError, match=f"add: --env {env_path} --env-args -x"):
        resume(run, **flags)


def test_what_the_user_has_named_once_is_kept_until_the_file_changes(run):
    store(run, "Game", "--scene", "a")
    resume(run, env="Game", env_args=["--scene", "a"])
    assert resume(run).env_path == resume(run, fresh_flags=True).env_path == "Game"
    for change in (("Other", "--scene", "a"), ("Game", "-logFile", "notes.txt")):
        store(run, *change)
        with pytest.raises(CorralError, match="you have not named"):
            resume(run)


def test_its_arguments_are_not_given_to_the_users_own_build(run):
    store(run, "Theirs", "-logFile", "notes.txt")
    with pytest.raises(CorralError, match="add: --env Mine --env-args -logFile notes"):
        resume(run, env="Mine")
    assert resume(run, "env_settings.env_args=[]", env="Mine").env_args == ()


def test_a_learner_launches_nothing_and_vouches_for_nothing(run):
    store(run, "Theirs")
    resume(run, has_workers=False)
    with pytest.raises(CorralError, match="you have not named"):
        resume(run)


def test_arguments_that_did_no_harm_to_a_built_in_scene_are_still_not_the_users(run):
    store(run, "builtin:ball", "-logFile", "notes.txt")
    resume(run)
    with pytest.raises(CorralError, match="you have not named"):
        resume(run, env="Mine")


@pytest.mark.parametrize("env_path", ["builtin:ball", "gym:CartPole-v1", None])
def test_an_environment_that_runs_nobodys_code_needs_no_flag(run, env_path):
    store(run, env_path)
    assert resume(run).env_path == env_path


def test_a_run_that_the_last_release_trained_here_needs_no_flag(run):
    store(run, "Game")
    load_or_create_token(str(run.resolve()))
    for events in run.glob("*/events.*"):
        events.unlink()
    events = run / "Lamp/events.out.tfevents.1.5.another-host.1"
    events.touch()
    with pytest.raises(CorralError, match="you have not named"):
        resume(run)
    events.rename(events.with_name(f"events.out.tfevents.1.5.{socket.gethostname()}.1"))
    assert resume(run).env_path == resume(run).env_path == "Game"
