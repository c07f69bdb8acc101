import pytest

from trainer_service.config.behavior import SelfPlaySettings
from trainer_service.core.protocol import (
    LATEST_SNAPSHOT,
    Brain,
    Delivery,
    Game,
    Hello,
    LearnerMessage,
    Share,
)
from trainer_service.learner.ingest.connection import Connection
from trainer_service.learner.self_play.league import League
from trainer_service.learner.self_play.opponent_pool import OpponentPool
from trainer_service.runs.metadata import SelfPlayState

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
            self.league.add_behavior(name, pool)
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


def test_the_pool_keeps_a_window_of_snapshots_save_steps_apart():
    match = Match(save_steps=100, window=3)
    for _ in range(9):
        match.record("A", 50)
    assert match.league.state("A")[1] == {3: b"200", 4: b"300", 5: b"400"}


def test_each_player_swaps_after_its_own_opponents_steps_and_gets_weights_only_once():
    match = Match(players=(4, 7), save_steps=1, swap_steps=10, team_change=10**6, window=99)
    assert match.record("A").opponents["A"] == ({4: 1, 7: 1}, {1: b"0"})
    for _ in range(50):
        assert match.record("A", 1) is None
    assert match.record("A", opponent_decisions={4: 9, 7: 9}) is None
    by_player, weights = match.record("A", opponent_decisions={4: 1}).opponents["A"]
    assert (by_player[7], weights) == (1, {by_player[4]: str(by_player[4] - 1).encode()})


def test_the_latest_policy_plays_its_share_of_the_swaps():
    match = Match(swap_steps=1, play_against_latest_model_ratio=0.3)
    lineups = (match.record("A", opponent_decisions={0: 1}) for _ in range(1000))
    latest = sum(each.opponents["A"].by_player[0] == LATEST_SNAPSHOT for each in lineups)
    assert latest == pytest.approx(300, abs=40)


def test_a_games_change_is_shared_among_its_opponents_by_their_ticks():
    match = Match(ASYMMETRIC, ratings={1: 1200.0, 2: 1600.0})
    match.record("A", 1, games=(Game(1.0, (Share("B", 1, 3), Share("B", 2, 1), Share("B", 9, 5))),))
    even = 0.75 * 0.5
    strong = 0.25 * 10 / 11
    assert match.league.rating("A") == pytest.approx(1200 + even + strong)
    expected = {LATEST_SNAPSHOT: 1200, 1: 1200 - even, 2: 1600 - strong}
    assert match.league.state("B")[0].ratings == pytest.approx(expected)


def test_a_game_against_itself_changes_nothing():
    match = Match()
    match.record("A", 1, games=(Game(0.0, (Share("A", LATEST_SNAPSHOT, 3),)),))
    assert match.league.rating("A") == 1200


def test_teams_take_turns_by_the_learners_steps_and_one_that_has_finished_gets_none():
    match = Match(ASYMMETRIC, team_change=100)
    assert match.record("A", 99).learning_team == 0
    lineup = match.record("A", 1)
    assert (lineup.learning_team, lineup.opponents["B"]) == (1, ({0: LATEST_SNAPSHOT}, {}))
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
    match.league.add_behavior(
        "B", pool := OpponentPool(SelfPlaySettings(team_change=9), SelfPlayState(), {})
    )
    pool.add_snapshot_if_due(0, b"0")
    assert match.record("B", opponent_decisions={0: 1000}).learning_team == 0


def test_a_lone_team_is_told_of_team_ids(caplog):
    Match([Brain("A")], team_change=1).record("A", 1)
    assert "Set the Team Id" in caplog.text
