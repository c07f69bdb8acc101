"""Whole runs with `--auto`, and `corral init`."""

import shutil

import pytest

from corral.runtime.settings.auto_flag import AutoFlag
from tests.support.in_process import run_settings, train
from tests.support.processes import ROOT, TEST_PLAYER, make_build
from trainer_service.config.loading import Draft, load_configuration
from trainer_service.runs.checkpoint import read_newest
from workers.scenes.catalog import SCENES, find_config


def auto_settings(tmp_path, scene="ferry", behavior=None, env=None, **options):
    flags = {
        "env_settings": {"env_path": f"builtin:{scene}", "seed": 1} | (env or {}),
        "checkpoint_settings": {"results_dir": tmp_path / "results"} | options,
    }
    draft = Draft(find_config(scene))
    draft.override(flags)
    AutoFlag(is_on=True, is_given=True).apply(draft.data)
    return draft.validate(behavior).settings


def policy_of(checkpoint):
    return {n: t.tolist() for n, t in checkpoint.tensors.items() if n.startswith("policy.")}


@pytest.mark.long
@pytest.mark.parametrize("scene", ["ball", "cliff", "drawbridge", "ferry", "orchard", "signpost"])
def test_one_recipe_solves_every_scene(tmp_path, scene):
    run = train(auto_settings(tmp_path, scene, {"target_reward": SCENES[scene].target}))
    (behavior,) = run.learner.stats().behaviors.values()
    assert behavior.reached_target


def test_the_buffer_grows_for_many_agents(tmp_path, trained):
    train(auto_settings(tmp_path, "ball", {"max_steps": 14_000}, {"num_areas": 10}))
    first, *_, last = map(len, trained["Ball"])
    assert first < 4096 <= last


def test_a_resume_keeps_the_stored_network(tmp_path):
    first = {"max_steps": 2000, "network_settings": {"hidden_units": 12}}
    folder = train(auto_settings(tmp_path, behavior=first)).folder.behavior("Ferry")
    before = read_newest(folder)
    train(auto_settings(tmp_path, behavior={"max_steps": before.metadata.step + 1}, resume=True))
    assert (after := read_newest(folder)).metadata.step > before.metadata.step
    assert policy_of(after) == policy_of(before)


@pytest.mark.parametrize("option", [{"resume": True}, {"initialize_from": "ppo", "run_id": "new"}])
def test_a_run_that_had_no_flag_goes_on_with_its_own_network(tmp_path, option, caplog):
    source = read_newest(train(run_settings(tmp_path)).folder.behavior("Ferry"))
    steps = source.metadata.step * ("resume" in option) + 1
    run = train(auto_settings(tmp_path, behavior={"max_steps": steps}, **option))
    assert policy_of(read_newest(run.folder.behavior("Ferry"))) == policy_of(source)
    assert (run.learner.outcome.error, "afresh" in caplog.text) == (None, False)


def test_its_weights_are_not_loaded_into_a_network_without_layer_norm(tmp_path):
    train(auto_settings(tmp_path, behavior={"max_steps": 1}))
    run = train(run_settings(tmp_path, options={"initialize_from": "ppo", "run_id": "b"}))
    assert "was trained with layer_norm" in str(run.learner.outcome.error)


def test_a_run_of_mlagents_goes_on_with_its_own_network(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/mlagents/Ferry", tmp_path / "results/ppo/Ferry")
    run = train(auto_settings(tmp_path, behavior={"max_steps": 5000}, resume=True))
    network = read_newest(run.folder.behavior("Ferry")).metadata.settings["network_settings"]
    assert (run.learner.outcome.error, network["hidden_units"]) == (None, 8)


@pytest.mark.parametrize(
    ("scene", "trainer", "has_self_play"), [("drawbridge", "poca", False), ("fencing", "ppo", True)]
)
def test_init_finds_groups_and_teams(commands, tmp_path, scene, trainer, has_self_play):
    commands.succeed("init", "--env", f"builtin:{scene}", "--seconds", 0)
    (found,) = load_configuration(tmp_path / "config.yaml").settings.behaviors.values()
    assert (found.auto, found.trainer_type, bool(found.self_play)) == (True, trainer, has_self_play)


def test_init_writes_a_file_that_trains_a_build_and_replaces_none(commands, tmp_path):
    env = "--env", make_build(tmp_path, TEST_PLAYER)
    output = commands.succeed("init", *env, "--seconds", 0)
    assert all(text in output for text in ("Early", "sensor ", "corral train config.yaml --env"))
    written = (tmp_path / "config.yaml").read_bytes()
    assert commands.run("init", *env)[0] == 1
    assert (tmp_path / "config.yaml").read_bytes() == written
    short = "--set", "default_settings.max_steps=1200", "--num-workers", 0
    assert "--auto has chosen for Early" in commands.succeed("train", "config.yaml", *env, *short)


def test_init_keeps_a_name_as_text(commands, tmp_path):
    name = "null: #é\n  x"
    commands.succeed("init", "--env", f"builtin:ball={name}", "--seconds", 0)
    assert list(load_configuration(tmp_path / "config.yaml").settings.behaviors) == [name]


def test_the_saved_policy_is_an_average_and_a_resume_goes_on_from_the_last_weights(tmp_path):
    folder = train(auto_settings(tmp_path, behavior={"max_steps": 14_000})).folder.behavior("Ferry")
    before = read_newest(folder)
    name = "policy.trunk.body.layers.0.weight"
    last = before.tensors[f"adam.last.{name}"]
    assert 0 < abs(before.tensors[name] - last).mean() < abs(last).mean() / 10
    train(auto_settings(tmp_path, behavior={"max_steps": before.metadata.step + 1}, resume=True))
    after = read_newest(folder)
    assert after.metadata.step > before.metadata.step
    assert all((after.tensors[key] == value).all() for key, value in before.tensors.items())


def test_a_run_ends_at_its_time_and_a_resume_needs_more(tmp_path, caplog):
    def run(seconds, **options):
        limits = {"max_time": seconds, "max_steps": 10**9}
        learner = train(auto_settings(tmp_path, behavior=limits, **options)).learner
        return learner.outcome.reason, learner.final_stats()

    reason, first = run(3)
    assert (reason, first.state, first.elapsed_s >= 3) == ("max_time", "finished", True)
    _, again = run(3, resume=True)
    assert again.behaviors["Ferry"].step == first.behaviors["Ferry"].step
    assert "Raise max_time to train it further" in caplog.text


@pytest.mark.long
def test_without_a_limit_a_run_learns_and_then_ends_by_itself(tmp_path, caplog):
    caplog.set_level("INFO")
    flags = {
        "default_settings": {"auto": True},
        "env_settings": {"env_path": "gym:CartPole-v1", "num_areas": 8, "seed": 1},
        "checkpoint_settings": {"results_dir": tmp_path},
    }
    learner = train(load_configuration(flags).settings).learner
    (behavior,) = learner.final_stats().behaviors.values()
    assert (learner.outcome.reason, learner.final_stats().state) == ("plateau", "finished")
    assert behavior.mean_reward > 450
    assert "has not improved since step" in caplog.text
    flags["checkpoint_settings"]["resume"] = True
    (again,) = train(load_configuration(flags).settings).learner.final_stats().behaviors.values()
    assert again.step == behavior.step
