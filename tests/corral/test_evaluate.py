"""`evaluate`, on the results of real runs."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from corral.evaluation.gate import Gate, read_baseline
from corral.evaluation.matches import find_sides, play_match
from corral.evaluation.models import ModelFile, ModelSet
from corral.evaluation.ranking import rank_checkpoints
from corral.evaluation.scores import score_models
from corral.evaluation.session import EvaluationRequest, Session
from corral.runtime.playing import running_players
from tests.support.data import make_spec
from tests.support.in_process import shipped_settings, train
from tests.support.processes import CORRAL, ROOT, make_build, python
from trainer_service.core.errors import CorralError
from trainer_service.core.fragment import RowKind
from trainer_service.core.protocol import Brain
from trainer_service.core.scoring.confidence import estimate, estimate_share
from trainer_service.core.simulation import Actions, AgentSteps, Reply
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from trainer_service.policy.export.model_info import ModelInfo
from trainer_service.runs.metadata import find_checkpoints
from workers.evaluation.counted_episodes import CountedEpisodes
from workers.evaluation.evaluator import Evaluator
from workers.rollout.episodes import EpisodeTracker
from workers.scenes import catalog
from workers.scenes.scene import Scene
from workers.scenes.simulation import Simulation

THEIRS = ROOT / "tests/fixtures/mlagents"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = shipped_settings(
        tmp_path_factory.mktemp("run"), "builtin:ferry", {"max_steps": 40_000}
    )
    return train(settings).folder.path


def evaluate(commands, *arguments, code=0):
    returned, output = commands.run("evaluate", "--json", "--seed", 1, *arguments)
    assert returned == code, output
    return json.JSONDecoder().raw_decode(output[output.index("[\n") :])[0]


def session_of(*sources, env="builtin:ferry", **fields):
    flags = {"env_settings": {"env_path": env, "seed": 1}}
    return Session(EvaluationRequest(sources=list(map(str, sources)), flags=flags, **fields))


def score(*sources, **fields):
    session = session_of(*sources, **fields)
    with session.running():
        return score_models(session, session.models)


def variant(monkeypatch, name, **changes):
    monkeypatch.setitem(catalog.SCENES, name, type("Variant", (catalog.SCENES[name],), changes))


def test_a_run_is_played_in_its_last_lesson_and_a_foreign_file_as_it_is(commands, run, tmp_path):
    build = make_build(tmp_path, [*CORRAL, "play", "ferry"])
    (last,) = evaluate(commands, run, "--env", build, "--episodes", 50, "--num-envs", 2)
    assert last["behavior"] == "Ferry"
    assert last["return"]["samples"] == 50
    assert 0.7 < last["return"]["low"] < last["return"]["mean"] < last["return"]["high"]

    near = "--env", "builtin:ferry", "--set", "environment_parameters.distance=0.1"
    (best,) = evaluate(commands, run, *near, "--best", "--deterministic")
    assert best["model"] == str(run / "Ferry-best.onnx")
    assert best["length"]["mean"] < 2 < last["length"]["mean"]
    (untrained,) = evaluate(commands, THEIRS / "Ferry.onnx", "--env", "builtin:ferry")
    assert untrained["return"]["high"] < 0


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("Visual.onnx", "takes {'obs_0': [3, 20, 24]"),
        ("cases.json", "is not an ONNX model"),
        ("Ferry", "has no model"),
        ("Ferry/checkpoint.pt", "is a checkpoint of ML-Agents"),
    ],
)
def test_what_cannot_play_the_scene_is_refused(commands, source, message):
    code, output = commands.run("evaluate", THEIRS / source, "--env", "builtin:ferry")
    assert code == 1, output
    assert message in output, output


def models_named(*files):
    """Each is a file's name, and optionally the behaviour in its metadata and the assigned one."""
    entries = []
    for name, recorded, assigned in ((*each.split(), None, None)[:3] for each in files):
        model = SimpleNamespace(path=Path(f"{name}.onnx"), info=ModelInfo(behavior=recorded))
        entries.append((ModelFile(model.path, assigned), model))
    return ModelSet(entries)


def test_a_model_goes_by_assignment_then_by_its_very_name_then_by_its_metadata():
    scene = "Bot-2", "Bot", "Cat", "Dog", "Eel", "Fox"
    models = models_named("Bot-2", "Bot", "Cat-best", "final_v3 Dog", "Eel Bot", "Cat Cat Fox")
    assert [models.find(name, scene) for name in scene] == models.models
    with pytest.raises(CorralError, match="Write Gnu=FILE"):
        models.choose(None, make_spec(name="Gnu"), scene)


@pytest.mark.parametrize("other", ["Bot-best", "Bot-1000", "copy Bot", "x y Bot"])
def test_two_files_for_one_behavior_are_refused(other):
    with pytest.raises(CorralError, match="are all for 'Bot'"):
        models_named("Bot", other).find("Bot", ["Bot"])


def test_a_model_says_what_it_is_and_is_played_in_its_lesson(commands, run, tmp_path):
    copy = tmp_path / "final.onnx"
    shutil.copy(run / "Ferry.onnx", copy)
    info = ModelInfo.read_from(onnx.load(copy))
    newest = find_checkpoints(run / "Ferry")[-1]
    assert info.behavior == "Ferry"
    assert info.run == "ppo"
    assert f"Ferry-{info.step}" == newest.stem
    assert info.score > 0.7
    assert str(run.parent).encode() not in copy.read_bytes()
    (by_file,) = score(copy)
    (by_run,) = score(run)
    (by_checkpoint,) = score(f"Ferry={newest}")
    assert by_file.parameters == by_run.parameters == by_checkpoint.parameters != {}
    assert by_file.episodes == by_run.episodes == by_checkpoint.episodes
    assert info.lessons["distance"].name in commands.succeed("inspect", copy)


def test_a_quantised_model_is_warned_of(commands, run, tmp_path, caplog):
    model = onnx.load(run / "Ferry.onnx")
    model.opset_import.add(domain="com.microsoft", version=1)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0.1), "scale"))
    model.graph.node.append(
        onnx.helper.make_node("QuantizeLinear", ["obs_0", "scale"], ["q"], domain="com.microsoft")
    )
    path = tmp_path / "Ferry.onnx"
    onnx.save(model, path)
    session_of(path)
    assert "since it is quantised" in caplog.text
    output = commands.succeed("inspect", path)
    assert "since it is quantised" in output
    assert "runs on" not in output


def test_the_gate_holds_a_build_to_a_reward_a_stat_and_a_baseline(commands, run, tmp_path):
    play = run, "--env", "builtin:ferry"
    (sound,) = evaluate(commands, *play, "--min-reward", 0.5, "--min-reward", "Ferry=0.6")
    assert sound["seed"] == 1
    assert len(sound["episodes"]) == 100
    assert sound["failures"] == []
    # As PowerShell's > saves it.
    baseline = tmp_path / "baseline.json"
    baseline.write_text(json.dumps([sound]), "utf-16")
    assert not Gate(baseline=read_baseline(baseline)).find_failures(score(run))

    limits = "--min-reward", 0.5, "--baseline", baseline, "--min-stat", "Absent=1"
    (broken,) = evaluate(commands, THEIRS / "Ferry.onnx", *play[1:], *limits, code=1)
    reward, stat, against_baseline, *_ = broken["failures"]
    assert "below 0.5" in reward
    assert "has not recorded the stat 'Absent'" in stat
    assert "clearly below the baseline's" in against_baseline


def test_a_gate_fails_if_a_model_never_plays(commands, run):
    models = run / "Ferry.onnx", f"Mate={run / 'Ferry-best.onnx'}"
    (result,) = evaluate(commands, *models, "--env", "builtin:ferry", "--min-reward", 0, code=1)
    assert result["failures"] == [f"{run / 'Ferry-best.onnx'} has played no behavior."]


@pytest.mark.parametrize(("match_ticks", "expected"), [(30, 30), (10**9, 3)])
def test_a_group_whose_members_respawn_has_its_matchs_return_or_else_a_members(
    match_ticks, expected
):
    counted = CountedEpisodes(20, counts_groups=True)
    spec = make_spec()

    def entries(agents, kind):
        ones = np.ones(len(agents))
        return AgentSteps(
            spec, np.array(agents), kind * ones, (), None, 0 * ones, ones, ones.astype(int)
        )

    for tick in range(1500):
        ending = [tick % 3] if tick % match_ticks else [0, 1, 2]
        counted.add_endings(0, entries(ending, RowKind.TERMINATED), tick)
        counted.add_decisions(0, entries([0, 1, 2], RowKind.DECISION), tick)
        counted.give_up_overdue(0, tick)
    assert counted.is_complete
    assert [each.group_reward for each in counted.finished if each.result] == [expected] * 20


def test_a_stat_has_a_floor_and_a_ceiling(run):
    results = score(run)
    key, value = next(iter(results[0].stats.items()))
    assert not Gate(min_stats={key: value}, max_stats={key: value}).find_failures(results)
    assert Gate(min_stats={key: value + 1}).find_failures(results)
    assert Gate(max_stats={key: value - 1}).find_failures(results)


@pytest.mark.parametrize("content", ["", "[]", "{}", '[{"behavior": "A"}]', "\x00"])
def test_what_is_no_baseline_is_refused(tmp_path, content):
    path = tmp_path / "baseline.json"
    path.write_text(content)
    with pytest.raises(CorralError, match="is not a baseline"):
        read_baseline(path)


def test_a_crash_gives_no_score(commands, run, tmp_path):
    crashing = (
        "import os, sys, corral.__main__ as m; from workers.scenes.ferry import Ferry; "
        "calls, advance = iter(range(40)), Ferry.advance; "
        "Ferry.advance = lambda *a: advance(*a) if next(calls) < 39 else os._exit(3); "
        "sys.argv[1:] = 'play', 'ferry', *sys.argv[1:3]; m.main()"
    )
    build = make_build(tmp_path, python(crashing))
    (result,) = evaluate(commands, run, "--env", build, "--episodes", 1000, code=1)
    assert result["episodes"]
    assert result["return"] is None
    assert "exited with code 3" in result["faults"][0]


def test_an_invalid_value_gives_no_score(run, monkeypatch):
    variant(monkeypatch, "ferry", advance=lambda s, _: (np.full(s.agents, np.nan), s.is_present))
    (result,) = results = score(run)
    assert result.reward is None
    assert Gate().find_failures(results) == ["An agent of 'Ferry' got a reward of nan."]


def test_endless_episodes_meet_the_time_limit_and_max_step_is_named(run, monkeypatch):
    def advance(scene, _actions):
        return np.zeros(scene.agents), np.zeros(scene.agents, bool)

    variant(monkeypatch, "ferry", advance=advance, max_episode_steps=10**9)
    (result,) = score(run, time_limit_s=1)
    assert result.reward is None
    assert "set Max Step" in result.faults[0]


def test_checkpoints_are_ranked_by_return(run):
    session = session_of(run, episodes=30)
    with session.running():
        ranking = rank_checkpoints(session, run)
    assert len(ranking) > 3
    assert ranking[0].step > ranking[-1].step
    assert ranking[0].score.low > ranking[-1].score.high


@pytest.fixture(scope="module")
def duel(tmp_path_factory):
    settings = shipped_settings(
        tmp_path_factory.mktemp("duel"), "builtin:fencing", {"max_steps": 60_000}
    )
    return train(settings).folder.path


def test_a_late_policy_beats_the_first_and_ties_with_itself(commands, duel):
    first = find_checkpoints(duel / "Fencer", by_skill=True)[0]
    play = duel, "--env", "builtin:fencing", "--episodes", 400
    (match,) = evaluate(commands, *play, "--versus", first)
    assert match["wins"] + match["draws"] + match["losses"] == 400
    assert match["has_swapped_sides"]
    assert match["wins"] > 320
    (mirror,) = evaluate(commands, *play, "--versus", duel)
    assert mirror["share"]["low"] < 0.5 < mirror["share"]["high"]


def test_swapping_sides_cancels_a_sides_advantage(duel, monkeypatch):
    def first_team_wins(scene, _actions):
        return np.resize([1.0, -1.0], scene.agents), np.ones(scene.agents, bool)

    variant(monkeypatch, "fencing", advance=first_team_wins)
    session = session_of(duel, env="builtin:fencing")
    with session.running():
        games, _ = play_match(
            session, find_sides(session), [session.models, session.load([str(duel)])], 50
        )
    assert (games.wins, games.draws, games.losses) == (25, 0, 25)


def test_unlike_teams_keep_their_sides(duel, monkeypatch):
    variant(monkeypatch, "fencing", names=("Left", "Right"))
    weak = find_checkpoints(duel / "Fencer", by_skill=True)[0]
    session = session_of(f"Right={duel / 'Fencer.onnx'}", env="builtin:fencing")
    with session.running():
        contestants = session.models, session.load([f"Left={weak}"])
        games, has_swapped = play_match(session, find_sides(session), contestants, 100)
    assert games.wins > 80
    assert not has_swapped


def test_self_play_is_ranked_by_a_tournament(duel):
    session = session_of(duel, env="builtin:fencing")
    with session.running():
        ranking = rank_checkpoints(session, duel)
    assert sum(each.games.wins - each.games.losses for each in ranking) == 0
    assert ranking[0].step > ranking[-1].step
    assert ranking[0].score.low > ranking[-1].score.high


def test_a_scene_of_one_team_has_no_match(run):
    session = session_of(run)
    with session.running(), pytest.raises(CorralError, match="one team"):
        find_sides(session)


def test_each_group_counts_once_however_many_of_it_were_left():
    simulation = Simulation(catalog.SCENES["drawbridge"], seed=0)
    tally = EpisodeTracker()
    ((brain, entries),) = simulation.step(Reply(reset=True)).decisions.items()
    tally.add_decisions(0, entries, 0, 0)
    all_pull = Actions(None, np.ones((len(entries), 1), int))
    ended = tally.add_endings(0, simulation.step(Reply({brain: all_pull})).endings[brain], 1)
    assert [each.group_reward for each in ended] == [None, None, 0] * 8


def test_ctrl_c_ends_the_wait_and_the_players(commands, run, tmp_path):
    build = make_build(tmp_path, python("import time; open('player.log', 'w'); time.sleep(999)"))
    started = commands.start("evaluate", run, "--env", build)
    started.wait_for((tmp_path / "player.log").exists)
    started.press_ctrl_c()
    assert started.finish() == 1
    assert "No episode has finished" in started.output
    assert not commands.leftovers()


class Lottery(Scene):
    """Agent n's episodes last n + 1 steps, and each step earns 1."""

    spec = BehaviorSpec("Lottery", (ObservationSpec("", (1,)),), ActionSpec(1))
    agents_per_area = 10
    max_episode_steps = 99

    def restart(self, agents):
        self.ages = np.where(np.isin(np.arange(10), agents), 0, getattr(self, "ages", 0))

    def observe(self):
        return (self.ages[:, None],)

    def advance(self, actions):
        self.ages += 1
        return np.ones(10), self.ages > np.arange(10)


class Still:
    memory_size = 0
    sampled_choices = None

    def act(self, observations, action_mask, memory):
        return Actions(observations[0], np.zeros((len(memory), 0), int)), memory


def test_the_episodes_that_count_are_the_first_to_begin(tmp_path, monkeypatch):
    settings = shipped_settings(tmp_path, "builtin:ball")
    monkeypatch.setitem(catalog.SCENES, "ball", Lottery)
    trial = Evaluator(lambda *_: Still(), 11)
    with running_players(settings, {}) as players:
        players.play_until(lambda: trial.is_complete, trial.step)
    finished = trial.by_brain[Brain("Lottery")].episodes.finished
    assert [each.reward for each in finished] == [1, 1, *range(2, 11)]


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (6, 2.571), (30, 2.045), (100_000, 1.960)])
def test_the_interval_is_students(count, t):
    found = estimate([4.0, 6.0] * (count // 2))
    assert (5 - found.low, found.high - 5) == pytest.approx([t / (count - 1) ** 0.5] * 2, rel=1e-3)


def test_the_members_of_a_group_are_one_sample():
    groups = [1.0, 4.0, 2.0, 7.0]
    assert estimate(
        np.repeat(groups, 3).tolist(), np.repeat(range(4), 3).tolist()
    ) == pytest.approx(estimate(groups))


@pytest.mark.parametrize(("wanted", "counts_groups", "groups"), [(10, False, 4), (10, True, 10)])
def test_whole_groups_are_counted(tmp_path, wanted, counts_groups, groups):
    model = SimpleNamespace(memory_size=0, sampled_choices=None)
    model.act = lambda _, __, memory: (Actions(memory, np.ones((len(memory), 1), int)), memory)
    brain = Brain(catalog.SCENES["drawbridge"].spec.name)
    trial = Evaluator(lambda *_: model, wanted, games_of=brain if counts_groups else None)
    with running_players(shipped_settings(tmp_path, "builtin:drawbridge"), {}) as players:
        players.play_until(lambda: trial.is_complete, trial.step)
    finished = trial.by_brain[brain].episodes.finished
    assert len(finished) == 3 * groups
    assert len({each.trial for each in finished}) == groups
    assert sum(each.result is not None for each in finished) == groups


def test_a_clean_sweep_has_wilsons_interval():
    assert estimate_share(10, 10)[:3] == pytest.approx((1, 0.7225, 1), abs=1e-4)
