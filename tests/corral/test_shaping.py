"""What a designer can ask for besides a return: limits, smoothness, a style, and levels."""

import json
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
import yaml
from click.testing import CliRunner

import corral
from corral.cli.main import cli
from tests.support.demos import record_expert
from tests.support.in_process import run_settings, running, train
from tests.support.judged_scenes import variant
from tests.support.processes import make_build
from tests.support.shaped_scenes import Dial, Errand, Horn, Park
from trainer_service.core.protocol import PlayerStat
from trainer_service.core.specs import ActionSpec
from trainer_service.demos.action_echoes import find_action_echoes
from trainer_service.demos.loading import load_demonstrations
from trainer_service.policy.export.model_info import ModelInfo
from trainer_service.runs.stored_run import StoredRun
from workers.scenes.catalog import SCENES
from workers.scenes.cliff import _FIRM_HOLD, Cliff
from workers.scenes.drawbridge import Drawbridge
from workers.scenes.fencing import Fencing

ENV = "builtin:shaped"
AUTO = {"auto": True, "hyperparameters": {}, "network_settings": {"hidden_units": 32}}
STEERED = {"limits": {"Park/Lawn": {"max": 0.2, "by": "fine"}}}


@pytest.fixture
def trained(monkeypatch, tmp_path):
    def run(scene, steps, behavior=None, **options):
        monkeypatch.setitem(SCENES, "shaped", scene)
        behavior = AUTO | {"max_steps": steps, "summary_freq": 2000} | (behavior or {})
        finished = train(run_settings(tmp_path, {"env_path": ENV}, behavior, options))
        assert finished.learner.outcome.error is None
        return finished

    return run


def with_actions(scene, actions):
    return variant(scene, spec=replace(scene.spec, actions=actions))


def command(*words):
    """In this process, so that it finds the scene."""
    return CliRunner().invoke(cli, list(map(str, words)), obj={})


def evaluate(*words):
    return command("evaluate", *words, "--env", ENV, "--seed", 1)


def played(model, **options):
    return corral.evaluate(model, env=ENV, seed=1, episodes=200, **options)[0]


def codes(run, name):
    return {finding.code: finding for finding in run.behavior(name).findings}


def test_the_scenes_stats_are_shown_wherever_a_run_is(trained):
    run = trained(Park, 8000, {"limits": {"Park/Lawn": {"max": 0.2}}})
    stats = run.behavior("Walker").score.stats
    assert stats["Park/Lawn"] > 0.8
    assert stats["Park/Crossings"] == pytest.approx(10 * stats["Park/Lawn"], rel=1e-5)
    for words in (["stats"], ["diagnose"], ["compare", run.folder.path]):
        assert "(at most 0.2: broken)" in command(*words, run.folder.path).stdout
    assert "Park/Lawn at most 0.2" in command("inspect", run.folder.model("Walker")).stdout
    assert "name that with `by`" in codes(run, "Walker")["unmet-limit"].message


def test_the_best_model_the_target_and_evaluate_all_keep_to_a_limit(trained):
    limit = {"limits": {"Park/Crossings": {"max": 7}}, "target_reward": 1.45}
    run = trained(Park, 8000, limit)
    assert run.behavior("Walker").mean_reward > 1.45
    assert not run.behavior("Walker").reached_target
    assert StoredRun(run.folder.path).best_metadata("Walker").score.stats["Park/Crossings"] <= 7

    newest = evaluate(run.folder.path)
    assert newest.exit_code == 1
    assert "must be at most 7" in newest.output
    assert evaluate(run.folder.path, "--max-stat", "Park/Crossings=1e6").exit_code == 0
    assert evaluate(run.folder.path, "--min-stat", "Park/Crossings=0").exit_code == 1
    ranking = json.loads(evaluate(run.folder.path, "--all-checkpoints", "--json").stdout)
    assert (bool(ranking[0]["breaches"]), bool(ranking[-1]["breaches"])) == (False, True)


@pytest.mark.long
@pytest.mark.parametrize("trainer", ["ppo", "sac"])
def test_a_steered_penalty_meets_a_limit_and_is_left_out_of_the_return(trained, trainer):
    run = trained(Park, 60_000, STEERED | {"trainer_type": trainer})
    result = played(run.folder.path)
    assert result.parameters == {}
    assert result.stats["Park/Lawn"] < 0.25
    walker = run.behavior("Walker")
    paid = 10 * run.learner.stats().steered["fine"] * walker.score.stats["Park/Lawn"]
    assert walker.steered_reward == pytest.approx(-paid, rel=0.4)
    assert not codes(run, "Walker").keys() & {"collapse", "no-progress", "ignored-parameter"}
    best = StoredRun(run.folder.path).best_metadata("Walker")
    assert 0.1 < best.score.stats["Park/Lawn"] <= 0.2
    assert played(run.folder.path, best=True).score > 1.05


def test_a_resume_keeps_the_steered_value_until_the_limit_is_dropped(trained):
    first = trained(Park, 9000, STEERED).learner.stats().steered["fine"]
    assert first > 0
    assert trained(Park, 9500, STEERED, resume=True).learner.stats().steered == {"fine": first}
    freed = trained(Park, 25_000, resume=True)
    assert freed.learner.stats().steered == {}
    assert freed.behavior("Walker").score.stats["Park/Lawn"] > 0.5


@pytest.mark.long
@pytest.mark.parametrize(
    ("slip", "limit", "code", "words"),
    [
        (0.5, {"Park/Lawn": {"max": 0.2, "by": "fine"}}, "unmet-limit", "out of reach"),
        (0, {"Park/Lawn": {"max": 0.2, "by": "fin"}}, "ignored-parameter", "have not changed"),
    ],
)
def test_a_run_says_why_steering_does_not_meet_its_limit(trained, slip, limit, code, words):
    run = trained(variant(Park, slip=slip), 65_000, {"limits": limit})
    (finding,) = (each for each in codes(run, "Walker").values() if each.severity == "warning")
    assert finding.code == code
    assert words in finding.message


def test_a_new_limit_that_the_best_model_breaks_sets_that_model_aside(trained):
    trained(Park, 6000)
    folder = trained(Park, 6500, STEERED, resume=True).folder
    (kept,) = folder.behavior("Walker").glob("Walker-*-best.onnx")
    assert played(kept).stats["Park/Lawn"] > 0.8


def test_a_value_set_by_hand_holds_a_steered_parameter_and_stays_out_of_the_model(
    trained, tmp_path, monkeypatch
):
    monkeypatch.setitem(SCENES, "shaped", Park)
    settings = run_settings(tmp_path, {"env_path": ENV}, AUTO | STEERED | {"max_steps": 10**9})
    with running(settings) as run, run.client() as client:
        run.wait_for(lambda: run.behavior("Walker"))
        client.set("fine", 1e-4)
        step = run.behavior("Walker").step
        run.wait_for(lambda: run.behavior("Walker").step > step + 8000)
        assert client.stats().steered == {"fine": 1e-4}
        client.checkpoint()
        assert played(run.folder.model("Walker")).parameters == {}


def test_a_limit_is_steered_under_self_play_and_with_groups(trained):
    for scene, behavior in ((Fencing, {"self_play": {}}), (Drawbridge, {"trainer_type": "poca"})):

        def advance(self, actions, scene=scene):
            self.stats.append(PlayerStat("Noise", self.rng.random()))
            return scene.advance(self, actions)

        limits = {"limits": {"Noise": {"max": 0.1, "by": "p"}}, "smoothness": 0.5}
        run = trained(
            variant(scene, advance=advance), 8000, behavior | limits, run_id=scene.__name__
        )
        assert run.learner.stats().steered["p"] > 0


def test_a_misspelt_stat_is_named(trained):
    run = trained(Park, 2000, {"limits": {"Park/Lawns": {"max": 0.2}}})
    assert "Did you mean 'Park/Lawn'?" in codes(run, "Walker")["unmet-limit"].message


@pytest.mark.long
@pytest.mark.parametrize(
    ("trainer", "actions", "figure"),
    [
        ("ppo", ActionSpec(1), "action 0"),
        ("sac", ActionSpec(1), "action 0"),
        ("ppo", ActionSpec(0, (6,)), "branch 0"),
    ],
)
def test_smoothness_trades_a_little_return_for_steadier_actions(trained, trainer, actions, figure):
    changes = []
    for smoothness in (0, 3):
        behavior = {"trainer_type": trainer, "smoothness": smoothness}
        run = trained(with_actions(Dial, actions), 16_000, behavior, force=True)
        result = played(run.folder.path, deterministic=True)
        assert result.score > 0.75
        changes.append(result.actions[f"{figure}: change per decision"])
    assert changes[1] < changes[0] / 2


@pytest.mark.long
def test_mean_actions_are_steady_and_keep_the_choice_that_deterministic_play_loses(
    trained, tmp_path, caplog
):
    run = trained(Horn, 45_000)
    assert "Choice 1 of branch 0" in codes(run, "Needle")["lost-choice"].message
    needle = run.behavior("Needle")
    sampled = played(run.folder.path).actions
    change = "action 0: change per decision"
    assert needle.actions[0].change == pytest.approx(sampled[change], rel=0.2)
    assert needle.branches[0].likeliest[1] < 0.02

    honks = "branch 0: share of choice 1"
    assert played(run.folder.path, deterministic=True).actions[honks] < 0.01
    assert "loses choice 1 of branch 0" in caplog.text
    assert played(run.folder.path, mean_actions=True).actions[honks] > 0.15

    assert command("export", run.folder.path, "--mean-actions", "--output", tmp_path).exit_code == 0
    model = corral.load_model(tmp_path / "Needle.onnx", seed=1)
    actions = model.act(np.zeros((200, 2)))
    assert np.ptp(actions["continuous"]) < 1e-6
    assert 0.1 < actions["discrete"].mean() < 0.5


@pytest.mark.parametrize("trainer", ["ppo", "sac"])
@pytest.mark.parametrize(("mean_actions", "is_sampled"), [(None, False), (False, True)])
def test_smoothness_gives_models_with_mean_actions_unless_told_not_to(
    trained, trainer, mean_actions, is_sampled
):
    memory = {"memory": {"sequence_length": 4, "memory_size": 8}, "hidden_units": 16}
    behavior = {"trainer_type": trainer, "smoothness": 1, "mean_actions": mean_actions}
    run = trained(Horn, 1500, behavior | {"network_settings": memory})
    assert run.behavior("Needle").losses["Losses/Smoothness Loss"] > 0
    operators = {node.op_type for node in onnx.load(run.folder.model("Needle")).graph.node}
    assert ("RandomNormalLike" in operators) == is_sampled
    assert "Multinomial" in operators
    change = "action 0: change per decision"
    sampled = played(run.folder.path, mean_actions=False).actions[change]
    assert sampled > 1.5 * played(run.folder.path, mean_actions=True).actions[change]


@pytest.mark.long
@pytest.mark.parametrize("obeys", [False, True])
def test_a_goal_that_the_policy_ignores_is_named(trained, obeys):
    run = trained(variant(Errand, obeys=obeys), 45_000)
    assert ("ignored-goal" in codes(run, "Bot")) != obeys


def choosing(choose):
    return lambda entries: (np.zeros((len(entries), 0)), choose(entries.observations[0])[:, None])


@pytest.mark.parametrize("trainer", ["ppo", "sac"])
def test_naming_a_demo_is_enough_to_learn_what_chance_never_finds(trained, tmp_path, trainer):
    climber = choosing(lambda ledges: _FIRM_HOLD[ledges.argmax(axis=1)])
    demo = record_expert(tmp_path / "a.demo", Cliff, climber, episodes=5)
    behavior = {"trainer_type": trainer, "behavioral_cloning": {"demo_path": demo}}
    assert played(trained(Cliff, 3000, behavior).folder.path).score > 0.9


@pytest.mark.long
@pytest.mark.parametrize(("style", "low", "high"), [(0, 0.9, 1), (1, 0, 0.3)])
def test_an_agent_outgrows_a_poor_demo_unless_it_must_keep_the_style(
    trained, tmp_path, style, low, high
):
    mostly_on_paths = choosing(lambda gains: (gains[:, 0] > 0.9).astype(int))
    demo = record_expert(tmp_path / "a.demo", Park, mostly_on_paths, episodes=40)
    run = trained(Park, 60_000, {"behavioral_cloning": {"demo_path": demo, "style": style}})
    (result,) = json.loads(evaluate(run.folder.path, "--like", demo, "--json").stdout)
    assert low <= result["stats"]["Park/Lawn"] <= high
    assert result["likeness"]["recording"]["branch 0: share of choice 1"] == pytest.approx(0.1, 0.4)
    difference = result["likeness"]["differences"]["branch 0"]
    assert difference == pytest.approx(result["stats"]["Park/Lawn"] - 0.1, abs=0.07)
    assert "share of choice 1" in evaluate(run.folder.path, "--like", demo).stdout


def test_pure_imitation_goes_on_after_a_resume(trained, tmp_path):
    demo = record_expert(
        tmp_path / "a.demo", Park, choosing(lambda gains: (gains[:, 0] > 0.5) * 1), 5
    )
    behavior = {
        "behavioral_cloning": {"demo_path": demo},
        "reward_signals": {"gail": {"demo_path": demo}},
    }
    trained(Park, 1000, behavior)
    assert (
        "Losses/Pretraining Loss"
        in trained(Park, 2000, behavior, resume=True).behavior("Walker").losses
    )


def test_only_an_observation_that_repeats_the_last_action_is_blurred(tmp_path):
    class Wheel(Dial):
        def advance(self, actions):
            outcome = super().advance(actions)
            self.jump = actions.continuous[:, 0]
            return outcome

    rng = np.random.default_rng(0)

    def drive(entries):
        centre, wheel = entries.observations[0].T
        turned = 0.7 * wheel + 0.1 * centre + rng.normal(0, 0.1, len(wheel))
        return turned[:, None], np.zeros((len(wheel), 0), int)

    steps = load_demonstrations(Wheel.spec, record_expert(tmp_path / "a.demo", Wheel, drive, 20))
    assert find_action_echoes(Wheel.spec, steps)[0].tolist() == [False, True]


def test_a_sweep_that_runs_out_of_time_keeps_its_rows_and_names_no_worst(trained):
    run = trained(Park, 1).folder.path
    values = ",".join(map(str, range(1000)))
    result = evaluate(run, "--sweep", f"mud={values}", "--episodes", 1000, "--time-limit", 3)
    assert result.exit_code == 1
    assert "not played to the end" in result.stdout
    assert "worst" not in result.stdout


def test_a_sweep_plays_every_combination_and_fails_on_the_worst(trained, tmp_path):
    run = trained(Park, 3000).folder.path
    sweep = "--sweep", "mud=0.05,0,0.02", "--sweep", "fine=0,0.01"
    printed = evaluate(run, *sweep, "--json").stdout
    rows = json.loads(printed)
    assert [row["stats"]["Park/Mud"] for row in rows] == pytest.approx(
        [0.05, 0.05, 0, 0, 0.02, 0.02]
    )
    assert [row["parameters"]["fine"] for row in rows] == ["0", "0.01"] * 3

    gated = evaluate(run, *sweep, "--min-reward", 1)
    assert gated.exit_code == 1
    assert "The worst is mud=0.05 fine=0.01" in gated.stdout
    assert gated.stdout.count("failed") == 2
    assert evaluate(run, "--sweep", "mud=0,0.02", "--min-reward", 1).exit_code == 0

    (tmp_path / "baseline.json").write_text(printed)
    assert evaluate(run, *sweep, "--baseline", tmp_path / "baseline.json").exit_code == 0


@pytest.mark.parametrize(
    "sweep",
    [
        "mud",
        "mud=",
        "=1",
        "mud=a",
        "mud=nan",
        "müd=1",
        "mud=1e39",
        f"m={','.join(map(str, range(1001)))}",
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_played(sweep):
    result = evaluate("tests/fixtures/format-3", "--sweep", sweep)
    assert isinstance(result.exception, SystemExit)
    assert any(word in result.output for word in ("track=4,5,6", "ASCII", "32-bit", "combinations"))


def test_models_for_one_behavior_take_turns_and_only_real_differences_are_named(trained, tmp_path):
    weak = trained(Park, 1, run_id="weak").folder.path
    strong = trained(Park, 6000, run_id="strong").folder
    copy = tmp_path / "final.onnx"
    copy.write_bytes(strong.model("Walker").read_bytes())
    _, worse, same = json.loads(evaluate(strong.path, weak, copy, "--json").stdout)
    assert {"return", "Park/Lawn"} <= set(worse["clear_differences"])
    assert same["clear_differences"] == []
    assert "clearly lower return" in evaluate(strong.path, weak).stdout


def test_export_takes_the_policy_nearest_to_a_stat_among_those_within_the_limits(trained, tmp_path):
    slow = {"hyperparameters": {"learning_rate": 2e-4}, "limits": {"Park/Lawn": {"max": 0.85}}}
    run = trained(Park, 12_000, slow).folder.path
    wanted = "--stat", "Park/Lawn=0.6", "--stat", "Park/Lawn=1"
    flags = "--env", ENV, "--episodes", 200, "--output", tmp_path
    assert command("export", run, *wanted, *flags).exit_code == 0
    easy = tmp_path / "Walker-stat-Lawn0.6.onnx"
    assert played(easy).stats["Park/Lawn"] == pytest.approx(0.6, abs=0.07)
    hard = ModelInfo.read_from(onnx.load(tmp_path / "Walker-stat-Lawn1.onnx"))
    assert 0.7 < hard.score_stats["Park/Lawn"] <= 0.85
    assert (
        "Did you mean 'Park/Lawn'" in command("export", run, "--stat", "Park/lawn=1", *flags).output
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("words", "best"),
    [
        ((), 0.01),
        (("--minimize", "Park/Lawn"), 1e-9),
        (("--set", "default_settings.limits={Park/Lawn: {max: 0.58}}"), 1e-9),
    ],
)
def test_tune_ranks_by_a_stat_or_within_the_limits(commands, tmp_path, words, best):
    make_build(tmp_path, [sys.executable, "-m", "tests.support.shaped_scenes"])
    (tmp_path / "c.yaml").write_text("default_settings: {auto: true, max_steps: 12000}")
    search = "--search", "learning_rate=1e-9,0.01", "--trials", 3
    commands.succeed("tune", "c.yaml", "--env", "Game", "--seed", 1, *search, *words)
    trials = json.loads((tmp_path / "results/tune/trials.json").read_text())["trials"]
    assert {float(trial["values"]["learning_rate"]) for trial in trials} == {1e-9, 0.01}
    written = yaml.safe_load((tmp_path / "results/tune/best.yaml").read_text())
    assert float(written["default_settings"]["hyperparameters"]["learning_rate"]) == best
