"""Whatever judges a policy, on scenes where the first or the last reward to arrive misleads."""

import json
import re
import sys

import onnx
import pytest
from click.testing import CliRunner

import corral
from corral.cli.main import cli
from tests.support.in_process import run_settings, running, train
from tests.support.judged_scenes import Crowd, Darts, Lap, Pointer, Stuck, variant
from tests.support.network import Namespace, can_isolate
from tests.support.processes import make_build
from tests.support.slider import slider_settings
from trainer_service.policy.export.model_info import ModelInfo
from workers.scenes.catalog import SCENES

AUTO = {"auto": True, "hyperparameters": {}, "network_settings": {}}
FROZEN = {"hyperparameters": {"batch_size": 1024, "buffer_size": 4096, "learning_rate": 1e-9}}
SELF_PLAY = AUTO | {"self_play": {"save_steps": 2000, "swap_steps": 500}, "max_steps": 12_000}
ENV = "builtin:judged"


@pytest.fixture
def settings_for(monkeypatch, tmp_path):
    def make(scene, behavior, options=None, **sections):
        monkeypatch.setitem(SCENES, "judged", scene)
        return run_settings(tmp_path, {"env_path": ENV}, behavior, options, **sections)

    return make


def run_command(*words):
    """In this process, so that it finds the scene."""
    return CliRunner().invoke(cli, list(map(str, words)), obj={})


def evaluate_json(*words):
    result = run_command("evaluate", *words, "--env", ENV, "--seed", 1, "--json")
    return json.loads(result.stdout)[0]


def mean_return(model, episodes=400):
    return corral.evaluate(model, env=ENV, episodes=episodes, seed=1)[0].score


def info_of(model):
    return ModelInfo.read_from(onnx.load(model))


def test_quick_wins_do_not_reach_a_target(settings_for):
    run = train(settings_for(Crowd, FROZEN | {"max_steps": 60_000, "target_reward": 0.9}))
    bot = run.behavior("Bot")
    assert not bot.reached_target
    assert bot.score.low < 1 / 3 < bot.score.high < 0.45
    assert bot.score.episodes == 400


def test_a_finished_run_keeps_its_models_score_while_its_agents_play_on(settings_for):
    behavior = FROZEN | {"max_steps": 5000}
    first = train(settings_for(Darts, behavior))
    saved = info_of(first.folder.model("Bot")).score
    assert first.behavior("Bot").ledger.not_training > 0
    assert first.behavior("Bot").score.mean == saved
    resumed = train(settings_for(Darts, behavior, {"resume": True}))
    assert resumed.behavior("Bot").score.mean == saved


@pytest.mark.parametrize("measure", [{}, {"measure": "stat", "stat": "Won"}])
@pytest.mark.parametrize("length", [0, 100])
def test_quick_wins_do_not_pass_a_lesson(settings_for, measure, length):
    criteria = {"behavior": "Bot", "threshold": 0.8, "min_lesson_length": length} | measure
    lessons = [{"name": n, "value": n, "completion_criteria": criteria} for n in range(2)]
    parameters = {"level": {"curriculum": lessons}}
    behavior = FROZEN | {"max_steps": 60_000}
    run = train(settings_for(Crowd, behavior, environment_parameters=parameters))
    assert run.learner.stats().lessons == {"level": 0}


def test_an_untrained_policy_does_not_stay_the_best_after_a_short_run(settings_for):
    quick = {"hyperparameters": {"batch_size": 256, "buffer_size": 2048, "learning_rate": 0.01}}
    train(settings_for(Crowd, quick | {"max_steps": 8000}))
    run = train(settings_for(Crowd, quick | {"max_steps": 200_000}, {"resume": True}))
    best = run.folder.model("Bot", best=True)
    assert mean_return(best) == pytest.approx(info_of(best).score, abs=0.05)
    assert info_of(best).score > 0.9


def test_an_episode_that_never_ends_holds_up_neither_the_target_nor_an_evaluation(settings_for):
    run = train(settings_for(Stuck, AUTO | {"max_steps": 40_000, "target_reward": 0.9}))
    assert run.behavior("Bot").reached_target
    result = evaluate_json(run.folder.path, "--time-limit", 60)
    assert (result["score"]["unfinished"], result["score"]["mean"] > 0.85) == (1, True)
    assert "did not end" in result["faults"][0]


def test_a_stat_is_of_the_counted_episodes_and_the_baseline_covers_it(settings_for, tmp_path):
    run = train(settings_for(Crowd, {"max_steps": 1})).folder.path
    sound = evaluate_json(run, "--episodes", 400)
    assert sound["stats"]["Won"] == pytest.approx(sound["return"]["mean"])
    assert sound["stat_estimates"]["Won"] == pytest.approx(sound["return"])

    baseline = tmp_path / "baseline.json"
    baseline.write_text(json.dumps([sound]))
    assert evaluate_json(run, "--episodes", 300, "--baseline", baseline)["failures"] == []
    settings_for(variant(Crowd, max_episode_steps=2), {})  # Nobody has time to win.
    failures = evaluate_json(run, "--baseline", baseline)["failures"]
    assert any("'Won' is 0, clearly below the baseline's" in each for each in failures)


def test_a_short_run_has_a_best_model_and_levels_whose_scores_are_their_own(settings_for, tmp_path):
    slow = AUTO | {"hyperparameters": {"learning_rate": 2e-4}, "max_steps": 12_000}
    run = train(settings_for(Lap, slow))
    best = run.folder.model("Bot", best=True)
    assert info_of(best).score_low < mean_return(best, 30) < info_of(best).score_high

    shares = "--skill", 0.3, "--skill", 0.6
    result = run_command("export", run.folder.path, *shares, "--env", ENV, "--output", tmp_path)
    assert result.exit_code == 0, result.output
    easy = tmp_path / "Bot-skill30.onnx"
    normal = tmp_path / "Bot-skill60.onnx"
    assert 1 / 3 < info_of(easy).score < info_of(normal).score < 0.9
    for model in (easy, normal):
        assert mean_return(model, 30) == pytest.approx(info_of(model).score, abs=0.03)


@pytest.mark.parametrize(
    "changes",
    [
        {"pay": ((1, -1), (-0.01, -0.01))},
        {"pay": ((1, 0),)},
        {"pay": ((1, 0.1),)},
        {"teams": 4},
    ],
    ids=["time penalty", "loser gets nothing", "loser gets a little", "four teams"],
)
def test_results_compare_the_sides_in_training_and_in_a_match(settings_for, tmp_path, changes):
    scene = variant(Darts, **changes)
    frozen = SELF_PLAY | {"auto": False, "max_steps": 3000} | FROZEN
    untrained = train(settings_for(scene, frozen, {"run_id": "untrained"}))
    assert untrained.behavior("Bot").elo == pytest.approx(1200, abs=25), "among equals"

    run = train(settings_for(scene, SELF_PLAY | {"max_steps": 6000 * scene.teams}))  # All learn.
    assert run.behavior("Bot").elo > 1230
    assert info_of(run.folder.model("Bot", best=True)).step > 3000
    match = evaluate_json(run.folder.path, "--versus", untrained.folder.path, "--episodes", 400)
    assert (match["draws"], match["share"]["mean"] > 0.7) == (0, True), match


def test_games_without_a_winner_are_named_and_choose_nothing(settings_for):
    run = train(settings_for(variant(Darts, pay=((1, 1),)), SELF_PLAY | {"max_steps": 3000}))
    bot = run.behavior("Bot")
    assert [(each.code, each.severity) for each in bot.findings] == [("no-winner", "warning")]
    assert (bot.score, run.folder.model("Bot", best=True).exists()) == (None, False)
    output = run_command("evaluate", run.folder.path, "--versus", run.folder.path, "--env", ENV)
    assert "Every game was a draw" in output.output


def test_a_student_that_is_paid_nothing_goes_on_until_it_acts_like_its_teacher(
    settings_for, tmp_path, commands
):
    teacher = train(settings_for(Pointer, AUTO | {"max_steps": 20_000})).folder.path
    scene = "tests.support.judged_scenes", "UnpaidPointer"
    build = make_build(tmp_path, [sys.executable, "-m", *scene])
    flags = "--env", build, "--num-workers", 0, "--policy-lag", 0, "--seed", 1
    commands.succeed("distill", teacher, "--hidden-units", 8, *flags)
    assert mean_return(teacher.with_name("ppo-small")) > mean_return(teacher) - 0.02 > 0.7


def test_a_model_plays_in_one_world_however_it_is_named(settings_for):
    engine = {"engine_settings": {"time_scale": 3}, "environment_parameters": {"prize": 1}}
    with running(settings_for(Crowd, FROZEN | {"max_steps": 10**9}, **engine)) as live:
        live.wait_for(lambda: live.behavior("Bot"))
        live.wait_for(lambda: live.behavior("Bot").step > 60_000)
        live.learner.set("prize", -1)
    run = live.folder.path
    best = [evaluate_json(run, "--best"), evaluate_json(run / "Bot-best.onnx")]
    last = [evaluate_json(run), evaluate_json(run / "Bot.onnx")]
    for (by_folder, by_file), prize in ((best, "1"), (last, "-1")):
        assert by_folder["parameters"] == by_file["parameters"] == {"prize": prize}
        assert by_folder["return"] == by_file["return"]
    assert info_of(run / "Bot.onnx").simulation["engine_settings"]["time_scale"] == 3
    assert "Played with prize = -1." in run_command("evaluate", run, "--env", ENV).output


def test_the_evidence_for_a_warning_outlasts_a_resume(monkeypatch, tmp_path):
    def diagnose(max_steps, **options):
        behavior = {"max_steps": max_steps}
        run = train(slider_settings(monkeypatch, tmp_path, behavior, options, reward_scale=0.0))
        return run_command("diagnose", run.folder.path).output

    assert "too early to tell" in diagnose(12_000)
    assert "Warning [no-reward]" in diagnose(24_000, resume=True)
    assert "Warning [no-reward]" in diagnose(24_100, resume=True)


@pytest.mark.long
def test_the_finalists_of_a_self_play_search_play_each_other(commands, tmp_path):
    build = make_build(tmp_path, [sys.executable, "-m", "tests.support.judged_scenes", "Darts"])
    config = tmp_path / "c.yaml"
    config.write_text("default_settings: {auto: true, max_steps: 8000, self_play: {window: 5}}")
    search = "--search", "learning_rate=1.0e-9,1.0e-3", "--trials", 4, "--parallel", 2
    command = "tune", config, "--env", build, "--seed", 1, *search
    prefix = Namespace(commands).prefix if can_isolate() else ()
    output = commands.succeed(*command, prefix=prefix)
    rows = re.findall(r"trial-\d +finished +([\d.]+)% of the points .* (\S+)\n", output)
    assert (len(rows), rows[0][1], rows[-1][1]) == (4, "1.0e-3", "1.0e-9"), output
    assert float(rows[0][0]) > 55 > 45 > float(rows[-1][0])

    config.write_text(config.read_text().replace("8000", "9000"))
    code, output = commands.run(*command, "--resume", prefix=prefix)
    assert (code, "max_steps from 8000 to 9000" in output) == (1, True), output
