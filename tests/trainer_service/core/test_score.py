"""Scores, cohorts and games, on cases with known answers."""

import numpy as np
import pytest

from trainer_service.core.protocol import Delivery, Episode, EpisodeCounts
from trainer_service.core.scoring.cohorts import CohortQueue
from trainer_service.core.scoring.games import GameJudge, Outcome
from trainer_service.core.scoring.score import score_episodes


def test_a_score_adds_the_groups_reward_and_counts_a_group_once():
    episodes = [Episode(0.5, 1, 0, shared) for total in (1, 3) for shared in (None, None, total)]
    score = score_episodes(episodes)
    assert (score.mean, score.episodes) == (2.5, 2)
    assert score.high - score.mean == pytest.approx(12.706, rel=1e-3)


def test_unfinished_episodes_alone_are_no_score():
    overdue = Episode(1, 5000, 0, is_unfinished=True)
    assert score_episodes([overdue]) is None
    assert score_episodes([overdue, Episode(0, 1, 0)]).unfinished == 1


def test_a_few_wins_in_a_row_leave_room_for_the_losses_nearby():
    wins = [Episode(1, 1, 0)] * 10
    loss = Episode(0, 1, 0)
    assert score_episodes(wins, [*wins, loss]).low < 0.85


def test_the_best_of_many_equal_policies_has_their_true_score_within_its_interval():
    rng = np.random.default_rng(0)
    plain = 0
    widened = 0
    for _ in range(200):
        samples = rng.normal(size=(30, 20))
        best = score_episodes([Episode(r, 1, 0) for r in samples[samples.mean(1).argmax()]])
        plain += best.low < 0
        widened += best.as_best_of(30).low < 0
    assert plain < 140 < 190 <= widened


def deliver(queue, stream, begun, *ended, cut=0):
    """Each ended episode is a number, which is also its reward."""
    episodes = tuple(Episode(number, 1, 0, number=number) for number in ended)
    delivery = Delivery("A", 1, episodes=episodes, episode_counts={0: EpisodeCounts(begun, cut)})
    return [[each.reward for each in cohort.episodes] for cohort in queue.add(stream, delivery, 1)]


def test_a_cohort_waits_for_its_longest_episode_and_for_those_of_other_workers():
    queue = CohortQueue(0)
    assert deliver(queue, 1, 3) == deliver(queue, 2, 2, 0) == deliver(queue, 1, 4, 2, 1) == []
    assert deliver(queue, 1, 5, 3) == []
    assert deliver(queue, 1, 6, 0) == [[0, 1, 2]]
    assert deliver(queue, 2, 3, 1) == [[0, 1], [3]]
    assert queue.agents == 4


def test_the_short_episodes_beside_those_that_were_cut_do_not_count():
    queue = CohortQueue(0)
    assert deliver(queue, 1, 2) == deliver(queue, 1, 3, 0) == deliver(queue, 1, 4, 2) == []
    assert deliver(queue, 1, 6, 3, 4, 5, cut=4) == [[4, 5]]


@pytest.mark.parametrize("leaves", [False, True])
def test_a_worker_that_leaves_or_falls_silent_does_not_hold_the_others_up(leaves):
    queue = CohortQueue(0)
    deliver(queue, 1, 1)
    if leaves:
        queue.remove_stream(1)
    released = [deliver(queue, 2, number + 1, number) for number in range(1 if leaves else 1001)]
    assert sum(map(len, released)) == len(released)


def play(side, rewards, first_tick=0, is_terminated=True):
    peak = max(map(abs, rewards[:-1]), default=0)
    return Outcome(side, first_tick, sum(rewards), rewards[-1], peak, is_terminated)


def results(outcomes, judge=None, running=()):
    judged = dict((judge or GameJudge()).judge(outcomes, lambda: running))
    return [judged[each] and judged[each].result for each in outcomes if each in judged]


@pytest.mark.parametrize(
    ("winner", "loser"),
    [
        ([1], [-1]),
        ([1, -0.01], [-1, -0.005]),
        ([-0.1], [-0.5]),
        ([0.1] * 3 + [1], [0.1] * 40 + [-1]),  # The loser has gathered more on the way.
        ([0.1, 1], [0.3] * 9 + [1, -1]),
        ([1, 1, -1], [-1, -1, 1]),  # It has lost the last of three rounds.
    ],
)
def test_the_winner_is_told_however_the_scene_pays(winner, loser):
    assert results([play(0, winner), play(1, loser)]) == [1, 0]


def test_arenas_that_keep_time_are_told_apart_in_any_order():
    ours, theirs = (
        [play(side, [r]) for r in each] for side, each in enumerate([(1, 0, -1), (0, 1, -1)])
    )
    assert sorted(results(ours + theirs)[:3]) == [0, 0.5, 1]


def test_arenas_of_different_sizes_are_paired_in_the_order_listed():
    ours, theirs = ([play(s, [share * n, 0]) for n in (1, 9, 3)] for s, share in enumerate((6, 4)))
    assert results(ours + theirs) == [1, 1, 1, 0, 0, 0]


def test_a_prize_for_lasting_until_max_step_is_a_win():
    assert results([play(s, [0, r], is_terminated=False) for s, r in enumerate((1, 0))]) == [1, 0]


def test_one_more_moves_time_penalty_does_not_spoil_a_draw():
    judge = GameJudge()
    results([play(0, [-0.01, 1]), play(1, [-0.01, -1])], judge)
    assert results([play(0, [-0.01] * 5), play(1, [-0.01] * 4)], judge) == [0.5, 0.5]


@pytest.mark.parametrize(("rival", "expected"), [(0.1, [0.5, 0.5]), (-2, [1, 0])])
def test_max_step_is_a_draw_unless_points_were_won_from_the_other_side(rival, expected):
    outcomes = [play(side, [r, 0], is_terminated=False) for side, r in enumerate((2, rival))]
    assert results(outcomes) == expected


def test_four_equal_teams_average_half_the_points_and_one_wins():
    judged = GameJudge().judge([play(side, [float(side == 0)]) for side in range(4)], tuple)
    assert [each.result for _, each in judged] == [1, 0, 0, 0]
    assert sum(each.points for _, each in judged) == pytest.approx(2)


def test_sides_that_drop_out_in_turn_are_compared_once_the_last_has():
    judge = GameJudge()
    first = play(0, [0.1, 0.1])
    last = play(1, [0.1] * 9)
    assert judge.judge([first], lambda: {0}) == []
    assert {o.side: each.result for o, each in judge.judge([last], tuple)} == {0: 0, 1: 1}


def test_an_outcome_without_an_opponent_has_a_result_only_if_the_scene_pays_by_sign():
    judge = GameJudge()
    assert results([play(0, [-1], 1)], judge) == results([play(1, [-1], 2)], judge) == [None]
    assert results([play(1, [1], 3)], judge) == [1]
