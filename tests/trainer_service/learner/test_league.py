import numpy as np
import pytest

from tests.support.processes import ROOT
from trainer_service.config.behavior import SelfPlaySettings
from trainer_service.core.protocol import (
    LATEST_SNAPSHOT,
    Brain,
    Contestant,
    Delivery,
    Game,
    Hello,
    LearnerMessage,
    Opponents,
)
from trainer_service.learner.ingest.connection import Connection
from trainer_service.learner.self_play.hardest_to_beat import HardestToBeat
from trainer_service.learner.self_play.league import League
from trainer_service.learner.self_play.opponent_pool import OpponentPool
from trainer_service.runs.checkpoint import read_newest
from trainer_service.runs.metadata import SelfPlayState
from trainer_service.runs.skill_levels import SkillLevels

SYMMETRIC = (Brain("A", 0), Brain("A", 1))
ASYMMETRIC = (Brain("A", 0), Brain("B", 1))


class Match:
    def __init__(self, brains=SYMMETRIC, players=(0,), learning_team=None, ratings=(), **settings):
        self.league = League(0, learning_team)
        self.connection = Connection(Hello(players))
        settings = SelfPlaySettings(**{"play_against_latest_model_ratio": 0} | settings)
        self.steps = dict.fromkeys((brain.behavior for brain in brains), 0)
        for name in self.steps:
            pool = OpponentPool(settings, SelfPlayState(), {})
            pool.add_snapshot_if_due(0, b"0")
            pool.ratings |= ratings
            self.league.pools[name] = pool
        self.league.add_teams(self.connection, brains)

    def record(self, name, steps=0, is_training=True, **fields):
        """Deliver, with the step as the weights, and return the unread lineup if there is one."""
        self.steps[name] += steps
        weights = str(self.steps[name]).encode() if is_training else None
        self.league.record(
            self.connection, Delivery(name, steps, **fields), self.steps[name], weights
        )
        self.connection.send(LearnerMessage())
        return self.connection.next_message().lineup

    def play(self, snapshot, share, team=0, margins=(2, -2)):
        """Have A win a share of 400 games, which are spread evenly."""
        wins = np.diff(np.floor(share * np.arange(401) + 1e-9)) > 0
        opponents = (Contestant("A", snapshot),)
        games = [Game(float(won), opponents, team, margins[int(not won)]) for won in wins]
        self.record("A", games=games)


def test_the_pool_keeps_a_window_of_snapshots_save_steps_apart():
    match = Match(save_steps=100, window=3)
    for _ in range(9):
        match.record("A", 50)
    assert match.league.pools["A"].snapshots == {3: b"200", 4: b"300", 5: b"400"}


def test_each_player_swaps_after_its_own_opponents_steps_and_gets_weights_only_once():
    match = Match(players=(4, 7), save_steps=1, swap_steps=10, team_change=10**6, window=99)
    assert match.record("A").opponents["A"] == Opponents({4: 1, 7: 1}, {1: b"0"})
    for _ in range(50):
        assert match.record("A", 1) is None
    assert match.record("A", opponent_decisions={4: 9, 7: 9}) is None
    by_player, weights, *_ = match.record("A", opponent_decisions={4: 1}).opponents["A"]
    assert (by_player[7], weights) == (1, {by_player[4]: str(by_player[4] - 1).encode()})


def test_the_latest_policy_plays_its_share_of_the_swaps():
    match = Match(swap_steps=1, play_against_latest_model_ratio=0.3)
    lineups = (match.record("A", opponent_decisions={0: 1}) for _ in range(1000))
    latest = sum(each.opponents["A"].by_player[0] == LATEST_SNAPSHOT for each in lineups)
    assert latest == pytest.approx(300, abs=40)


def test_a_games_change_is_shared_among_its_opponents():
    match = Match(ASYMMETRIC, ratings={1: 1200.0, 2: 1600.0})
    opponents = tuple(Contestant("B", number) for number in (1, 2, 9))
    match.record("A", 1, games=(Game(1.0, opponents),))
    even = 0.5 * 0.5
    strong = 0.5 * 10 / 11
    assert match.league.pools["A"].ratings[LATEST_SNAPSHOT] == pytest.approx(1200 + even + strong)
    expected = {LATEST_SNAPSHOT: 1200, 1: 1200 - even, 2: 1600 - strong}
    assert match.league.pools["B"].ratings == pytest.approx(expected)


def test_a_game_against_itself_changes_nothing():
    match = Match()
    match.record("A", 1, games=(Game(0.0, (Contestant("A"),)),))
    assert match.league.pools["A"].ratings[LATEST_SNAPSHOT] == 1200


def test_a_prioritized_pool_is_thinned_evenly_and_keeps_its_best():
    match = Match(save_steps=100, window=6, prioritized=True)
    pool = match.league.pools["A"]
    pool.protected = 2
    for _ in range(100):
        match.record("A", 100)
    first, protected, *others = pool.steps.values()
    assert (first, protected, others[-1], len(others)) == (0, 100, 10_000, 4)
    assert max(np.diff([protected, *others])) < 4000


def test_an_opponent_that_wins_is_drawn_more_often():
    match = Match(save_steps=100, swap_steps=1, team_change=10**6, prioritized=True)
    match.record("A", 100)
    match.play(1, 0.9)
    match.play(2, 0.3)
    lineups = (match.record("A", opponent_decisions={0: 1}) for _ in range(500))
    assert sum(each.opponents["A"].by_player[0] == 2 for each in lineups) > 430


def test_the_table_weighs_wins_by_their_margins_and_takes_out_a_sides_advantage():
    match = Match(save_steps=100)
    match.record("A", 100)
    match.play(1, 0.75, margins=(1, -9))
    match.play(2, 0.8, team=1)
    match.play(LATEST_SNAPSHOT, 0.8, team=1)
    matchups = match.league.describe("A", 101).matchups
    shares = {each.opponent: each.share for each in matchups}
    assert shares == pytest.approx({"step 0": 0.25, "step 100": 0.5})


@pytest.mark.parametrize(("later", "is_cycle"), [(0.3, True), (0.48, False)])
def test_a_clear_loss_after_a_clear_win_is_a_cycle(later, is_cycle):
    match = Match(save_steps=100)
    for share in (0.8, 0.5, later):
        match.play(1, share)
        match.record("A", 100)
    expected = "step 0", 100, pytest.approx(0.8), 300, pytest.approx(0.3)
    assert match.league.results.cycle("A", ["A"], 300) == (expected if is_cycle else None)


def test_the_best_policy_is_the_hardest_to_beat_and_not_the_highest_rated():
    match = Match(save_steps=100, prioritized=True)
    pool = match.league.pools["A"]
    stored = read_newest(ROOT / "tests/fixtures/format-2-self-play/Fencer")

    def take_policy():
        changes = {"step": match.steps["A"], "score": pool.score()}
        return stored._replace(metadata=stored.metadata.model_copy(update=changes))

    hardest = HardestToBeat("A", match.league, take_policy, limits=[])
    levels = SkillLevels()
    best_steps = []
    # The third policy clearly beats the first two, but the untrained one beats it by more.
    for shares in ({1: 0.6}, {1: 0.6, 2: 0.6}, {1: 0.15, 2: 0.75, 3: 0.75}):
        for snapshot, share in shares.items():
            match.play(snapshot, share)
        match.record("A", 100)
        levels = hardest.choose(levels, match.steps["A"], is_final=False)
        best_steps.append(levels.best.metadata.step)
    assert pool.ratings[LATEST_SNAPSHOT] > pool.ratings[3]
    assert best_steps == [100, 200, 200]


def test_teams_take_turns_by_the_learners_steps_and_one_that_has_finished_gets_none():
    match = Match(ASYMMETRIC, team_change=100)
    assert match.record("A", 99).learning_team == 0
    lineup = match.record("A", 1)
    assert (lineup.learning_team, lineup.opponents["B"]) == (1, Opponents({0: LATEST_SNAPSHOT}, {}))
    assert match.record("A", 500) is None, "these were on their way"
    assert match.record("B", 100).learning_team == 0
    assert match.record("A", 1, is_training=False).learning_team == 1
    assert match.record("B", 100) is None


def test_the_turn_of_a_team_that_never_appears_passes():
    match = Match(learning_team=5, team_change=100)
    assert match.record("A", opponent_decisions={0: 99}).learning_team == 5
    assert match.record("A", opponent_decisions={0: 1}).learning_team == 0


def test_an_opponents_short_team_change_does_not_end_the_learners_turn():
    match = Match(ASYMMETRIC, team_change=10**6, swap_steps=10**6)
    pool = OpponentPool(SelfPlaySettings(team_change=9), SelfPlayState(), {})
    match.league.pools["B"] = pool
    pool.add_snapshot_if_due(0, b"0")
    assert match.record("B", opponent_decisions={0: 1000}).learning_team == 0


def test_a_lone_team_is_told_of_team_ids(caplog):
    Match([Brain("A")], team_change=1).record("A", 1)
    assert "Set the Team Id" in caplog.text
