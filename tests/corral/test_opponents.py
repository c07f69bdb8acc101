"""Self-play under --auto, opponents from outside, and exploiters, in whole runs."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import corral
from corral.cli.main import cli
from tests.support.in_process import run_settings, train
from tests.support.judged_scenes import variant
from tests.support.processes import ROOT, make_build
from tests.support.rival_scenes import Bouts, Hands, exploitability
from trainer_service.runs.checkpoint import read_newest
from trainer_service.runs.stored_run import StoredRun
from workers.scenes.catalog import SCENES

AUTO = {"auto": True, "hyperparameters": {}, "network_settings": {}}
SELF_PLAY = AUTO | {"self_play": {}}
MEMORY = {"network_settings": {"memory": {"memory_size": 64, "sequence_length": 4}}}
THEIRS = ROOT / "tests/fixtures/mlagents"
QUICK = {"num_workers": 0, "policy_lag": 0, "seed": 1}


@pytest.fixture(autouse=True)
def _scenes(monkeypatch, tmp_path):
    monkeypatch.setitem(SCENES, "hands", Hands)
    monkeypatch.setitem(SCENES, "bouts", Bouts)
    monkeypatch.chdir(tmp_path)


def run_of(folder, scene, behavior, options=None, **sections):
    run = train(
        run_settings(folder, {"env_path": f"builtin:{scene}"}, behavior, options, **sections)
    )
    assert run.learner.outcome.error is None
    return run


def build_of(folder, scene):
    return make_build(folder, [sys.executable, "-m", "tests.support.rival_scenes", scene])


@pytest.fixture(scope="module")
def fencers(tmp_path_factory):
    """A skilled fencer that has memory, and one that has learned nothing."""
    folder = tmp_path_factory.mktemp("fencers")
    strong = run_of(folder, "fencing", SELF_PLAY | MEMORY | {"max_steps": 8000}, {"run_id": "pro"})
    weak = run_of(folder, "fencing", {"max_steps": 1}, {"run_id": "novice"})
    return strong.folder.path, weak.folder.path


@pytest.mark.long
def test_play_closes_in_on_the_best_mixture_and_without_the_magnet_does_not(tmp_path):
    def play(name, **hyperparameters):
        own = {"max_steps": 100_000, "checkpoint_interval": 10_000, "keep_checkpoints": 5}
        own["hyperparameters"] = hyperparameters
        run = run_of(tmp_path, "hands", SELF_PLAY | own, {"run_id": name})
        models = run.folder.behavior("Bot").glob("*.onnx")
        return max(map(exploitability, models)), [
            each.code for each in run.behavior("Bot").findings
        ]

    worst, findings = play("auto")
    assert worst < 0.1  # Uniform play has 1/3.
    assert "going-in-circles" not in findings
    worst, _ = play("plain", magnet=0, beta=0.001)
    assert worst > 0.3


def test_both_teams_learn_and_nothing_is_reset_or_cut(tmp_path, trained):
    run = run_of(tmp_path, "bouts", SELF_PLAY | {"max_steps": 12_000})
    fencer = run.behavior("Fencer")
    assert fencer.elo > 1230
    assert not fencer.ledger.discarded.get("reset_or_crash")
    updates = trained["Fencer"]
    teams = np.concatenate([each.rows.team[each.decision] for each in updates])
    assert teams.mean() == pytest.approx(0.5, abs=0.06)
    ticks = np.concatenate([each.rows.tick[each.decision] for each in updates])
    assert 0.7 < len(teams) / (Bouts.agents_per_area * ticks.max()) < 0.99, "the share that is used"
    # A pair's game has a length of its own, so an episode that changed its role would be shorter.
    episodes = read_newest(run.folder.behavior("Fencer")).metadata.recent_episodes
    assert min(each.decisions for each in episodes) == 3
    assert {each.opponent for each in fencer.self_play.matchups} >= {"step 0"}


def test_an_erratic_opponent_is_the_policy_with_some_random_choices(tmp_path, fencers):
    own = AUTO | MEMORY | {"self_play": {"erratic_ratio": 1}, "max_steps": 4000}
    own["hyperparameters"] = {"learning_rate": 1e-9}
    run = run_of(tmp_path, "fencing", own, {"initialize_from": str(fencers[0])})
    fencer = run.behavior("Fencer")
    assert 0.3 < fencer.mean_reward < 0.85  # Against itself it has 0, and against chance 0.99.
    assert fencer.elo == 1200


def test_a_resume_keeps_the_magnet_and_the_table(tmp_path):
    folder = run_of(tmp_path, "bouts", SELF_PLAY | {"max_steps": 7000}).folder.behavior("Fencer")
    before = read_newest(folder)
    run_of(tmp_path, "bouts", SELF_PLAY | {"max_steps": 7000}, {"resume": True})
    after = read_newest(folder)
    assert after.metadata.created > before.metadata.created
    assert before.metadata.self_play.records
    assert after.metadata.self_play == before.metadata.self_play
    name = "heads.discrete.logits.weight"
    magnet = after.tensors[f"adam.magnet.{name}"]
    np.testing.assert_array_equal(magnet, before.tensors[f"adam.magnet.{name}"])
    assert 0 < abs(magnet).mean() < abs(after.tensors[f"adam.last.policy.{name}"]).mean()


@pytest.mark.long
def test_groups_with_memory_learn_against_an_outside_model_on_two_workers(tmp_path, fencers):
    own = SELF_PLAY | MEMORY | {"trainer_type": "poca", "max_steps": 20_000}
    own["self_play"] = {"opponents": fencers[1], "play_against_latest_model_ratio": 0.5}
    env = {"env_path": str(build_of(tmp_path, "doubles")), "num_envs": 3}
    run = train(run_settings(tmp_path, env, own), workers=((0, 1), (2,)), lockstep=False)
    assert run.learner.outcome.error is None
    fencer = run.behavior("Fencer")
    (rate,) = fencer.win_rates
    assert (rate.model, rate.share > 0.7) == ("novice", True)
    ledger = fencer.ledger
    assert ledger.trained + ledger.buffered + sum(ledger.discarded.values()) == fencer.step


def test_unlike_sides_learn_at_once_and_meet_each_others_snapshots(tmp_path):
    run = run_of(tmp_path, "bouts=Left,Right", SELF_PLAY | {"max_steps": 8000})
    for name, other in (("Left", "Right"), ("Right", "Left")):
        own = run.behavior(name)
        assert own.ledger.trained > 0.7 * 8000
        against_first = [each for each in own.self_play.matchups if each.opponent.endswith(" 0")]
        assert against_first[-1].opponent == f"{other} at step 0"
        assert against_first[-1].share > 0.7
        assert run.folder.model(name, best=True).exists()


def test_win_rates_tell_a_run_from_a_checkpoint_and_outlast_the_files(tmp_path, fencers):
    strong = shutil.copytree(fencers[0], tmp_path / "pro")
    weak = shutil.copy(StoredRun(fencers[1]).newest_checkpoint("Fencer").path, "novice.safetensors")
    own = {"hyperparameters": {"learning_rate": 1e-9}, "versus": [strong, weak], "max_steps": 9000}

    def rates(run):
        return {each.model: each.share for each in run.behavior("Fencer").win_rates}

    before = run_of(tmp_path, "bouts", AUTO | own)
    assert rates(before) == pytest.approx({"pro": 0, weak: 0.5}, abs=0.1)
    assert before.behavior("Fencer").elo is None
    assert "Win Rate/pro" in before.folder.stats_csv.read_text()

    shutil.rmtree(strong)
    shutil.copy(fencers[0] / "Fencer.onnx", weak)
    assert rates(run_of(tmp_path, "bouts", AUTO | own, {"resume": True})) == rates(before)
    after = run_of(tmp_path, "bouts", AUTO | own | {"max_steps": 16_000}, {"resume": True})
    assert rates(after) != rates(before)
    assert rates(after) == pytest.approx(rates(before), abs=0.15)


def test_a_frozen_behavior_plays_its_model_and_gets_no_files(tmp_path, fencers):
    shipped = tmp_path / "Models/Right.onnx"
    shipped.parent.mkdir()
    content = (fencers[1] / "Fencer.onnx").read_bytes()
    shipped.write_bytes(content)
    behaviors = {"Left": AUTO | {"max_steps": 6000}, "Right": {"frozen_model": str(shipped)}}
    env = "builtin:fencing=Left,Right"
    result = corral.train({"behaviors": behaviors}, env=env, export_to="Models", **QUICK)
    assert list(result.stats.behaviors) == StoredRun(result.folder).behaviors == ["Left"]
    (rate,) = result.stats.behaviors["Left"].win_rates
    assert (rate.model, rate.share > 0.9) == ("Right.onnx", True)
    assert shipped.read_bytes() == content
    left, right = corral.evaluate(result.folder, env=env, seed=1)
    assert (left.score > 0.8, Path(right.model).read_bytes()) == (True, content)


def test_the_flag_gives_opponents_only_to_behaviors_that_have_any(tmp_path, fencers):
    own = {"max_steps": 300}
    behaviors = {"Left": own | {"self_play": {"window": 3}}, "Right": own}
    env = "builtin:fencing=Left,Right"
    result = corral.train({"behaviors": behaviors}, env=env, opponent=fencers[1], **QUICK)
    settings = StoredRun(result.folder).settings().behaviors
    assert (settings["Left"].self_play.opponents, settings["Right"].self_play) == (
        fencers[1:],
        None,
    )


def test_the_flag_adds_a_model_which_plays_only_its_own_behavior(fencers):
    shutil.copy(fencers[0] / "Fencer.onnx", "Right.onnx")
    own = SELF_PLAY | {"self_play": {"opponents": str(fencers[1])}, "max_steps": 8000}
    own["self_play"]["play_against_latest_model_ratio"] = 0
    env = "builtin:fencing=Left,Right"
    result = corral.train({"default_settings": own}, env=env, opponent="Right.onnx", **QUICK)
    met = {name: [x.model for x in each.win_rates] for name, each in result.stats.behaviors.items()}
    assert met == {"Left": ["novice", "Right.onnx"], "Right": ["novice"]}


@pytest.mark.parametrize(
    "keywords", [{"versus": "results/ppo/Fencer.onnx"}, {"opponent": THEIRS / "Ferry.onnx"}]
)
def test_a_resume_with_a_wrong_opponent_changes_nothing(tmp_path, keywords):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-2-self-play", tmp_path / "results/ppo")
    stored = {
        path: path.read_bytes() for path in (*folder.glob("*.yaml"), *folder.glob("Fencer/*"))
    }
    with pytest.raises(corral.CorralError, match=r"would drop its snapshots|takes .* gives"):
        corral.train(env="builtin:fencing", resume=True, max_steps=9000, **keywords, **QUICK)
    assert {path: path.read_bytes() for path in stored} == stored


def test_a_run_of_the_last_release_goes_on_under_auto_with_its_opponents(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-2-self-play", tmp_path / "results/ppo")
    before = read_newest(folder / "Fencer")
    corral.train(env="builtin:fencing", resume=True, auto=True, max_steps=12_000, **QUICK)
    after = read_newest(folder / "Fencer")
    assert after.opponents.items() > before.opponents.items()
    played = {record.opponent.snapshot for record in after.metadata.self_play.records}
    assert played & before.opponents.keys()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"versus": "nowhere"}, "--versus: There is no run or model at nowhere"),
        ({"opponent": "."}, "has no model for 'Fencer'"),
        ({"opponent": ROOT / "README.md"}, "README.md is not an ONNX model"),
        ({"versus": THEIRS / "Ferry.onnx"}, "takes .* and 'Fencer' gives"),
        ({"versus": ".", "opponent": "."}, "Give only one"),
        ({"set": {"behaviors.Fencer.frozen_model": "."}}, "none would learn"),
    ],
)
def test_an_opponent_that_cannot_play_is_refused_at_the_start(keywords, message):
    with pytest.raises(corral.CorralError, match=message):
        corral.train(env="builtin:fencing", **keywords, **QUICK)


@pytest.mark.long
def test_an_exploiter_finds_the_exact_weakness_and_can_join_the_pool(tmp_path, commands):
    model = run_of(tmp_path, "hands", {"max_steps": 1}).folder.model("Bot")
    flags = "--env", build_of(tmp_path, "hands"), "--num-workers", 0, "--policy-lag", 0, "--seed", 1
    output = commands.succeed("exploit", "results/ppo", "--max-steps", 30_000, *flags)
    lead = float(re.search(r"Lead in reward, for each game: ([\d.]+)", output)[1])
    assert lead == pytest.approx(exploitability(model), abs=0.05)
    assert lead > 0.2
    assert int(re.search(r"half of that lead by step ([\d,]+)", output)[1].replace(",", "")) < 9000
    flag = output.rpartition("add to corral train: ")[2].split()
    output = commands.succeed("train", "--run-id", "next", "--max-steps", 9000, *flag, *flags)
    assert re.search(r"Bot against ppo-exploiter: [\d.]+% of the points", output), output


def test_a_model_of_mlagents_with_another_network_plays_the_other_team(monkeypatch):
    monkeypatch.setitem(SCENES, "ferry", variant(SCENES["ferry"], teams=2))
    own = {"default_settings": AUTO | {"max_steps": 10_000}}
    result = corral.train(own, env="builtin:ferry", versus=THEIRS, **QUICK)
    ledger = result.stats.behaviors["Ferry"].ledger
    assert ledger.not_training > 0.3 * ledger.decisions
    (copy,) = (result.folder / "run_logs").glob("opponent-*.onnx")
    assert copy.read_bytes() == (THEIRS / "Ferry.onnx").read_bytes()


def test_the_table_of_checkpoints_shows_who_beats_whom(fencers):
    def evaluate(*words):
        flags = "--all-checkpoints", "--env", "builtin:fencing", "--seed", "1", "--episodes", "200"
        return CliRunner().invoke(cli, ["evaluate", str(fencers[0]), *flags, *words], obj={}).stdout

    best, *_, worst = json.loads(evaluate("--json"))
    (match,) = (each for each in best["against"] if each["step"] == worst["step"])
    assert match["weighted_share"]["low"] > 0.5
    assert re.search(rf"\n{best['step']:,} +\d+%\*", evaluate())
