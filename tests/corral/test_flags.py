import pytest
from click.testing import CliRunner

from corral.cli.commands.training.train import train
from corral.cli.main import cli
from corral.cli.run_flags import read_request
from corral.runtime.resolution import resolve_run_spec
from trainer_service.config.run import RunSettings
from trainer_service.core.output.logs import printable


def parse(*words):
    """Resolve the run that `corral train` would start."""
    values = train.make_context("train", list(words)).params
    return resolve_run_spec(read_request(**values), environ={})


def test_every_flag_of_mlagents_learn_sets_its_key():
    line = """--env G --base-port 6000 --num-envs 2 --num-areas 3 --seed 4 --timeout-wait 5
        --max-lifetime-restarts -1 --restarts-rate-limit-n 7 --restarts-rate-limit-period-s 8
        --width 9 --height 10 --quality-level 1 --time-scale=2.5 --target-frame-rate 30
        --capture-frame-rate 0 --no-graphics --no-graphics-monitor --run-id 007 --results-dir r
        --force --initialize-from old --inference --train --torch-device cpu --deterministic
        --debug --torch --tensorflow --listen [::1]:7 --num-workers 2 --policy-lag 0"""
    spec = parse(*line.split())
    settings = spec.settings.model_dump(mode="json")
    env = ["G", [], 6000, 2, 3, 4, 5, -1, 7, 8, None, None, {}]
    assert list(settings["env_settings"].values()) == env
    assert list(settings["engine_settings"].values()) == [9, 10, 1, 2.5, 30, 0, True, True]
    checkpoints = ["r", "007", False, True, "old", False, None, True, 300, True]
    assert list(settings["checkpoint_settings"].values()) == checkpoints
    assert list(settings["torch_settings"].values()) == ["cpu", False, False, None, False]
    assert spec.settings.for_behavior("Any").network_settings.deterministic
    assert (spec.network.listen, spec.workers.num_workers, spec.lockstep) == (("[::1]", 7), 2, True)


def test_absent_flags_leave_the_defaults():
    spec = parse("--seed", "1")
    expected = RunSettings(
        default_settings={"auto": True},
        env_settings={"seed": 1},
        checkpoint_settings={"auto_flag": True},
    )
    assert (spec.settings.model_dump(), spec.lockstep) == (expected.model_dump(), False)


@pytest.mark.parametrize("start", [["--env-args", "a b"], ["--env-args=a b"], ["--env-a", "a b"]])
def test_env_args_takes_all_remaining_words(start):
    settings = parse("--run-id", "x", *start, "--force", "--", "--help", "$HOME").settings
    assert settings.env_settings.env_args == ("a b", "--force", "--", "--help", "$HOME")
    assert not settings.checkpoint_settings.force


def test_the_flags_of_mlagents_learn_may_be_shortened_as_it_allows():
    line = "--run=x --se 4 --resum --env=G --num-e 2 --time-s 3 --det --max 5 --no-graphics"
    whole = """--run-id=x --seed 4 --resume --env=G --num-envs 2 --time-scale 3 --deterministic
        --max-lifetime-restarts 5 --no-graphics"""
    assert parse(*line.split()).settings == parse(*whole.split()).settings
    assert parse("--run-id", "--resum").settings.checkpoint_settings.run_id == "--resum"


@pytest.mark.parametrize("flag", ["--resu", "--num", "--eage"])
def test_an_ambiguous_flag_is_refused_and_so_is_a_shortened_one_of_corrals_own(flag):
    result = CliRunner().invoke(cli, ["train", flag], obj={})
    assert (result.exit_code, "No such option" in result.output) == (2, True)


def test_control_characters_cannot_reach_the_terminal():
    assert printable("Bär\x1b[2J\r\nnext") == "Bär\\x1b[2J\\r\nnext"
