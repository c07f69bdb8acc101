from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from tests.support.in_process import run_settings, running, shipped_settings, train
from trainer_service.core.fragment import RowKind
from trainer_service.core.protocol import LATEST_SNAPSHOT, Brain, Lineup, Opponents
from trainer_service.runs.checkpoint import read_newest
from trainer_service.runs.metadata import read_metadata
from workers.rollout.team_assignment import LEARNER, Role, TeamAssignment
from workers.scenes.catalog import SCENES

SELF_PLAY = {"save_steps": 500, "team_change": 1500, "swap_steps": 200, "window": 3}


class Roles:
    """One player's agents of the behaviour A, of which odd ids are on team 1."""

    def __init__(self):
        self.teams = TeamAssignment()
        self.player = SimpleNamespace(number=0, ticks=0)

    def draw(self, learning_team, snapshot):
        lineup = Lineup(learning_team, {"A": Opponents({0: snapshot}, {})}, all_teams_learn=True)
        assert not self.teams.update(lineup), "no reset"

    def of(self, agent, group=0):
        entries = SimpleNamespace(agent=np.array([agent]), group=np.array([group]))
        return self.teams.assign(self.player, Brain("A", agent % 2), entries, is_training=True)[0]


def test_an_agent_keeps_its_role_to_the_end_of_its_episode_and_a_group_shares_one():
    roles = Roles()
    opponent = Role(4, is_learning=False)
    roles.draw(0, 4)
    assert (roles.of(0), roles.of(1), roles.of(3, group=9)) == (LEARNER, opponent, opponent)
    roles.draw(1, 5)
    assert (roles.of(0), roles.of(1), roles.of(5, group=9)) == (LEARNER, opponent, opponent)
    assert (roles.of(2), roles.of(7)) == (Role(5, is_learning=False), LEARNER)
    assert roles.teams.snapshots_in_use("A") == {LATEST_SNAPSHOT, 4, 5}
    ended = roles.teams.release(roles.player, "A", np.array([1, 3, 5, 99]))
    assert ended == [opponent, opponent, opponent, None]
    assert roles.teams.snapshots_in_use("A") == {LATEST_SNAPSHOT, 5}
    roles.draw(1, LATEST_SNAPSHOT)
    assert roles.of(4) == LEARNER


def test_an_opponent_changes_within_an_endless_episode_and_on_a_new_stream():
    roles = Roles()
    roles.draw(0, 4)
    roles.of(1)
    roles.draw(0, 5)
    roles.player.ticks = 5001
    assert roles.of(1) == Role(5, is_learning=False)
    roles.teams.reset_stream()
    roles.draw(0, 2)
    assert roles.of(1) == Role(2, is_learning=False)


@pytest.mark.long
def test_elo_rises_on_two_workers_and_the_ledger_holds(tmp_path, trained):
    settings = shipped_settings(tmp_path, "builtin:fencing", num_envs=4)
    fencer = train(settings, workers=((0, 1), (2, 3)), lockstep=False).behavior("Fencer")
    assert fencer.elo >= SCENES["fencing"].target
    ledger = fencer.ledger
    assert ledger.trained + ledger.buffered + sum(ledger.discarded.values()) == fencer.step
    assert ledger.not_training == ledger.decisions - fencer.step > 0.9 * fencer.step

    # No player's tick has both teams in training, but for that in which one team's are cut.
    teams_by_tick = {}
    for update in trained["Fencer"]:
        rows = update.rows.select(update.decision)
        assert (rows.agent % 2 == rows.team).all()
        for player, tick, team in zip(rows.player, rows.tick, rows.team, strict=True):
            assert teams_by_tick.setdefault((player, tick), team) == team
    turns = [teams_by_tick[key] for key in sorted(teams_by_tick) if key[0] == 0]
    assert turns[0] == 0
    assert np.count_nonzero(np.diff(turns)) == 3


@pytest.mark.parametrize("trainer", ["ppo", "poca", "sac"])
def test_two_behaviors_take_turns_until_both_have_finished(tmp_path, trainer):
    own = {"trainer_type": trainer, "self_play": SELF_PLAY, "network_settings": {"hidden_units": 8}}
    own["hyperparameters"] = {"buffer_size": 512, "batch_size": 64}
    if trainer == "sac":
        own["hyperparameters"]["steps_per_update"] = 20
    behaviors = {"Left": own | {"max_steps": 2000}, "Right": own | {"max_steps": 5000}}
    env = {"env_path": "builtin:fencing=Left,Right"}
    run = train(run_settings(tmp_path, env, behaviors=behaviors))
    assert run.learner.outcome.error is None
    for name, stats in run.learner.stats().behaviors.items():
        assert stats.step >= behaviors[name]["max_steps"]
        assert stats.policy_version > 0
        assert stats.elo != 1200
        assert run.folder.model(name).exists()


def test_the_pool_the_ratings_and_the_turn_survive_a_resume(tmp_path, trained):
    def settings(max_steps, **options):
        own = {"self_play": SELF_PLAY, "max_steps": max_steps}
        return run_settings(tmp_path, {"env_path": "builtin:fencing"}, own, options)

    folder = train(settings(2200)).folder.behavior("Fencer")
    saved = read_newest(folder)
    state = saved.metadata.self_play
    assert state.learning_team == 1
    assert list(saved.opponents) == [3, 4, 5]
    assert len(set(saved.opponents.values())) > 1
    assert state.ratings[LATEST_SNAPSHOT] != 1200

    train(settings(2200, resume=True))
    again = read_newest(folder)
    assert again.metadata.created > saved.metadata.created
    assert (again.metadata.self_play, again.opponents) == (state, saved.opponents)
    trained.clear()
    with running(settings(9000, resume=True), lockstep=True) as run:
        first = run.wait_for(lambda: trained["Fencer"])[0].rows
    assert set(first.team[first.kind == RowKind.DECISION]) == {1}


@pytest.mark.long
def test_in_lockstep_an_asymmetric_game_repeats_itself(tmp_path):
    def play(name):
        own = {"self_play": SELF_PLAY}
        env = {"env_path": "builtin:fencing=Left,Right"}
        run = train(run_settings(tmp_path / name, env, own | {"max_steps": 2900}))
        model = onnx.load(run.folder.model("Left"))
        return model.graph, {p.key: p.value for p in model.metadata_props if p.key != "run_uuid"}

    assert play("first") == play("second")


def test_a_best_model_by_elo_is_set_aside_when_self_play_is_switched_off(tmp_path):
    env = {"env_path": "builtin:fencing"}
    train(run_settings(tmp_path, env, {"self_play": SELF_PLAY}))
    folder = train(run_settings(tmp_path, env, {"max_steps": 5000}, {"resume": True})).folder
    (earlier,) = folder.behavior("Fencer").glob("Fencer-*-best.safetensors")
    scores = [read_metadata(p).score.mean for p in (earlier, folder.best_checkpoint("Fencer"))]
    assert scores == pytest.approx([1200, 0], abs=100)
