"""What a resume starts from, and what it keeps of the run's settings, flags and files."""

import json
import shutil
import sys

import onnx
import pytest
import torch

import corral
from corral import Client
from corral.results.catalog import RunCatalog
from tests.support.in_process import run_settings, running, train
from tests.support.processes import ENDLESS, ROOT, make_build, tokens_at
from trainer_service.core.protocol import Episode
from trainer_service.policy.export.model_info import ModelInfo
from trainer_service.runs.older_formats import has_doubtful_rank
from trainer_service.runs.stored_run import StoredRun

FIXTURES = ROOT / "tests/fixtures"
QUICK = {"num_workers": 0, "policy_lag": 0, "seed": 1}
pytestmark = pytest.mark.many_commands


@pytest.fixture(autouse=True)
def _in_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def config(**behavior):
    sizes = {"hyperparameters": {"batch_size": 128, "buffer_size": 512}}
    return {"default_settings": sizes | {"network_settings": {"hidden_units": 16}} | behavior}


def ball(file=None, **flags):
    return corral.train(file, **{"env": "builtin:ball"} | QUICK | flags)


def step_of(model):
    return ModelInfo.read_from(onnx.load(model)).step


def checkpoint_steps(folder):
    names = (path.stem.rpartition("-")[2] for path in folder.glob("*/*.safetensors"))
    return sorted(int(name) for name in names if name.isdecimal())


def test_a_step_means_the_checkpoint_that_was_due_then():
    folder = ball(config(max_steps=3000, checkpoint_interval=1000)).folder
    first, second, _ = checkpoint_steps(folder)
    assert (first > 1020, second > 2040) == (True, True), "more than 2% late"
    for asked, expected in ((2000, second), (1999, first), (1000, first)):
        resumed = ball(config(max_steps=0), resume_from=asked)
        assert resumed.stats.behaviors["Ball"].step == expected


def test_a_nearby_later_checkpoint_is_not_taken_for_the_one_that_was_named():
    first = ball(config(max_steps=30_000)).stats.behaviors["Ball"].step
    second = ball(config(max_steps=first + 1), resume=True).stats.behaviors["Ball"].step
    assert first < second < 1.02 * first
    assert ball(config(max_steps=0), resume_from=first).stats.behaviors["Ball"].step == first


def test_going_back_keeps_the_earlier_skill_levels_and_makes_one_the_best():
    file = {"default_settings": {"auto": True, "max_steps": 20_000, "checkpoint_interval": 8000}}
    result = ball(file)
    assert step_of(result.best_models["Ball"]) > 9000
    steps = [int(path.stem.split("-")[1]) for path in result.folder.glob("Ball/*-skill.*")]
    *weaker, strongest = sorted(step for step in steps if step < 8000)
    file["default_settings"]["max_steps"] = 0
    best = ball(file, resume_from=8000).best_models["Ball"]
    assert step_of(best) >= strongest
    assert all((result.folder / f"Ball/Ball-{step}-skill.safetensors").exists() for step in weaker)
    assert ball(file, resume_from="best").stats.behaviors["Ball"].step == step_of(best)


def save_as_mlagents(folder, step, *, is_newest=True):
    """As ML-Agents does, write one state twice: by its step, and as `checkpoint.pt`."""
    state = torch.load(FIXTURES / "mlagents/Ferry/checkpoint.pt", weights_only=True)
    state["global_step"] = {key: torch.tensor([step]) for key in state["global_step"]}
    (folder / "Ferry").mkdir(parents=True, exist_ok=True)
    torch.save(state, folder / f"Ferry/Ferry-{step}.pt")
    if is_newest:
        torch.save(state, folder / "Ferry/checkpoint.pt")


def test_a_resume_goes_on_from_whichever_trainer_trained_last(tmp_path):
    case = json.loads((FIXTURES / "mlagents/cases.json").read_text())["Ferry"]

    def resume(max_steps):
        file = {"behaviors": {"Ferry": case["settings"] | {"max_steps": max_steps}}}
        result = corral.train(file, env="builtin:ferry", resume=True, **QUICK)
        return result.stats.behaviors["Ferry"].step

    save_as_mlagents(run := tmp_path / "results/ppo", 50_000)
    save_as_mlagents(run, 512)  # after its --force, which leaves the first file
    reached = resume(1500)
    assert resume(0) == reached >= 1500
    save_as_mlagents(run, 1000)
    assert resume(0) == resume(0) == 1000
    assert list(run.glob(f"earlier-results/*/Ferry/Ferry-{reached}.safetensors"))


@pytest.mark.parametrize("file", [None, {"behaviors": {"Ball": {"max_steps": 300}}}])
def test_a_default_that_is_given_now_wins_over_a_behaviors_stored_value(file):
    ball({"behaviors": {"Ball": {"max_steps": 300}}})
    resumed = ball(file, resume=True, set={"default_settings.max_steps": 900})
    assert resumed.stats.behaviors["Ball"].step >= 900


def test_an_earlier_set_lasts_beside_the_file_until_a_new_one_covers_it(tmp_path):
    (file := tmp_path / "c.yaml").write_text("behaviors: {Ball: {summary_freq: 100}}")
    first = ball(file, set={"behaviors.Ball.max_steps": 300}).stats.behaviors["Ball"].step
    assert ball(file, resume=True).stats.behaviors["Ball"].step == first
    longer = ball(file, resume=True, set={"default_settings.max_steps": 900})
    assert longer.stats.behaviors["Ball"].step >= 900


@pytest.mark.parametrize("file", [None, {"default_settings": {"max_steps": 900}}])
def test_the_flags_that_are_not_given_again_are_as_they_were(tmp_path, file):
    changes = {"default_settings.max_steps": 300, "default_settings.summary_freq": 200}
    ball({"default_settings": {}}, export_to="Models", time_scale=7, set=changes)
    longer = {} if file else {"set": {"behaviors.Ball.max_steps": 900}}
    resumed = corral.train(file, env="builtin:ball", resume=True, **longer)
    assert step_of(tmp_path / "Models/Ball.onnx") == resumed.stats.behaviors["Ball"].step >= 900
    assert resumed.stats.history[-1].step >= 800
    assert "time_scale: 7" in (resumed.folder / "configuration.yaml").read_text()

    ball(resume=True, fresh_flags=True, set={"behaviors.Ball.max_steps": 3000})
    assert step_of(tmp_path / "Models/Ball.onnx") < 3000


def test_the_flags_in_someone_elses_folder_are_not_followed(monkeypatch, tmp_path, caplog):
    ball(config(max_steps=300), export_to="Theirs")
    shutil.rmtree("Theirs")
    for name, value in tokens_at(tmp_path / "another user").items():
        monkeypatch.setenv(name, value)
    ball(config(max_steps=600), resume=True)
    assert not (tmp_path / "Theirs").exists()
    assert "by another user or on another machine" in caplog.text


def test_auto_lasts_if_it_came_from_the_flag_and_ends_if_the_file_drops_it():
    network = {"normalize": True, "layer_norm": True, "hidden_units": 128}
    sizes = {"batch_size": 64, "buffer_size": 256, "normalize_returns": True}
    sizes |= {"learning_rate": 1e-5, "learning_rate_schedule": "constant"}
    edited = config(
        network_settings=network, hyperparameters=sizes, max_steps=2000, summary_freq=900
    )

    def learning_rate(run_id, **first):
        ball(run_id=run_id, **first)
        return (
            ball(edited, run_id=run_id, resume=True)
            .stats.history[-1]
            .scalars["Policy/Learning Rate"]
        )

    by_file = learning_rate("file", file={"default_settings": {"auto": True, "max_steps": 300}})
    by_flag = learning_rate("flag", file={"default_settings": {"max_steps": 300}}, auto=True)
    assert (by_file, by_flag > 1e-4) == (pytest.approx(1e-5), True)


def test_what_is_set_in_a_live_run_outlasts_a_kill_until_it_is_given_anew(commands, tmp_path):
    (tmp_path / "c.yaml").write_text(ENDLESS)
    flags = "--env", "builtin:ball", "--num-workers", 0, "--set", "environment_parameters.gravity=9"
    started = commands.start("train", "c.yaml", *flags)
    started.wait_to_say("Step: 1000")
    with Client(tmp_path / "results/ppo") as client:
        client.set("gravity", 2)
    started.process.kill()
    started.finish()
    finished = {"default_settings.max_steps": 0}
    assert ball(resume=True, set=finished).stats.parameters == {"gravity": 2}
    given = finished | {"environment_parameters.gravity": 9}
    assert ball(auto_resume=True, set=given).stats.parameters == {"gravity": 2}, "as at a restart"
    assert ball(resume=True, set=given).stats.parameters == {}


def test_the_curves_do_not_depend_on_the_table_and_what_was_saved_in_it_is_kept(tmp_path):
    def reward_steps():
        curves = RunCatalog([tmp_path / "results"], Client).open("ppo").curves()
        return curves["Ball", "Environment/Cumulative Reward"].steps.tolist()

    table = ball(config(max_steps=2000, summary_freq=1000)).folder / "stats.csv"
    original = table.read_text()
    edited = original.replace(",1000,", ',"1,000",') + "Ball,2000,1.0,My note,#VALUE!"
    table.write_text(edited)
    assert reward_steps() == [1000, 2000]
    ball(config(max_steps=3000, summary_freq=1000), resume=True)
    assert table.with_name("stats-edited-1.csv").read_text() == edited
    assert table.read_text().startswith(original)
    assert reward_steps() == [1000, 2000, 3000]


def test_a_resume_does_not_rewrite_a_table_that_has_no_rows_to_drop():
    table = ball(config(max_steps=1000, summary_freq=500)).folder / "stats.csv"
    table.with_name("link").hardlink_to(table)
    ball(config(max_steps=2000, summary_freq=500), resume=True)
    assert table.samefile(table.with_name("link"))


def test_an_export_keeps_a_copy_of_another_runs_model_whatever_its_name(tmp_path):
    ball(config(max_steps=600), export_to="Models", results_dir="last month")
    shipped = (tmp_path / "Models/Ball.onnx").read_bytes()
    folder = ball(config(max_steps=900), export_to="Models").folder
    ball(config(max_steps=1200), resume=True)
    assert [path.read_bytes() for path in folder.glob("earlier-results/*/*")] == [shipped]


@pytest.mark.parametrize("stored", ["format-2", "format-2-self-play", "format-3"])
def test_a_run_of_every_release_resumes_whole(tmp_path, stored):
    shutil.copytree(FIXTURES / stored, folder := tmp_path / "results/ppo")
    (name,) = (before := StoredRun(folder)).behaviors
    old = before.newest_checkpoint(name)
    best = before.best_checkpoint(name)
    rows = (folder / "stats.csv").read_text()
    levels = before.skill_levels(name)
    env = before.settings().env_settings.env_path
    if not env.startswith("builtin:"):
        env = make_build(
            tmp_path,
            [
                sys.executable,
                "-m",
                "tests.support.lamp",
                "--sensor",
                "table",
                "--package",
                old.metadata.spec.package.version,
            ],
        )

    def resume(max_steps):
        changes = {"default_settings.max_steps": max_steps}
        corral.train(env=env, resume=True, set=changes, **QUICK)
        return StoredRun(folder)

    after = resume(0)
    new = after.newest_checkpoint(name)
    assert new.metadata.format_version == 3
    kept = {"step", "policy_version", "random"}
    assert new.metadata.model_dump_json(include=kept) == old.metadata.model_dump_json(include=kept)
    assert (new.history, new.opponents.items() >= old.opponents.items()) == (old.history, True)
    if old.metadata.self_play:
        assert new.metadata.self_play.ratings.items() >= old.metadata.self_play.ratings.items()
    torch.testing.assert_close(new.tensors, old.tensors, rtol=0, atol=0)
    assert after.best_metadata(name).score == best.metadata.score
    assert len(after.skill_levels(name).weaker) == len(levels.weaker)

    assert resume(old.metadata.step + 2000).newest_metadata(name).step > old.metadata.step
    assert (folder / "stats.csv").read_text().startswith(rows)
    assert not (folder / "earlier-results").exists()


def test_a_best_model_that_an_earlier_release_chose_by_quick_wins_is_set_aside():
    def is_doubtful(episodes):
        best = {"format_version": 2, "step": 6400, "episodes": episodes}
        best["recent_episodes"] = [Episode(1.0, 3, 0)] * 100
        return has_doubtful_rank(best, {"settings": {"self_play": None}})

    assert (is_doubtful(170), is_doubtful(2100)) == (True, False)


def test_a_resume_that_no_player_joins_keeps_the_diagnosis(tmp_path):
    first = train(run_settings(tmp_path))
    with running(run_settings(tmp_path, options={"resume": True}), workers=()):
        pass
    (stored,) = StoredRun(first.folder.path).stats().behaviors.values()
    assert stored.sensors == first.behavior("Ferry").sensors != []
