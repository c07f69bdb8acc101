"""Who won a game, for self-play and for matches.

Unity does not say which agents play each other. Episodes that end at one tick are taken to be of
the same games, and so are those that began at one tick if the sides drop out one after another.
Where several arenas keep time, one side's best result is paired with the other's worst, which is
exact if the two always add up to the same.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

WIN, DRAW, LOSS = 1.0, 0.5, 0.0

_MAX_LONE_ENDINGS = 0.1  # With a larger share, the sides of a game do not end together.
_DRAW_SHARE = 0.05  # of the gap between a winner's and a loser's final reward
_ROUNDING = 1e-5


@dataclass(slots=True, eq=False)
class Outcome:
    """How a game ended for one agent, or for one group. All rewards include the group's.

    Attributes:
        side: A team, or a behaviour if all agents share a team.
        total: The return.
        earlier_peak: The size of the largest reward before the last.
        is_terminated: False if Max Step ended it.
    """

    side: Hashable
    first_tick: int
    total: float
    last_reward: float
    earlier_peak: float
    is_terminated: bool


class GameResult(NamedTuple):
    """An outcome compared with those of the other sides.

    Attributes:
        result: `WIN` if it beat every other side, `LOSS` if any side beat it, and else `DRAW`.
        points: The mean result against each other side, so that equal players average a half.
        is_timeout: Whether it is a draw only because Max Step ended the game.
    """

    result: float
    points: float
    is_timeout: bool = False


Judged = tuple[Outcome, GameResult | None]
"""None stands for an outcome whose opponents cannot be told."""


class GameJudge:
    """Compares the outcomes in one player's scene, and learns from them how it pays a win."""

    def __init__(self) -> None:
        self._waiting = defaultdict[int, list[Outcome]](list)  # by first tick
        self._sides: set[Hashable] = set()
        self._endings = 0
        self._lone_endings = 0
        self._final_gap = 0.0  # the widest between a winner's and a loser's final reward
        self._final_results: set[float] = set()  # that final rewards have shown by their signs

    def judge(
        self, outcomes: Sequence[Outcome], running_since: Callable[[], Collection[int]]
    ) -> list[Judged]:
        """Take one tick's outcomes, and return those that are settled, from earlier ticks too.

        Args:
            running_since: Returns the first ticks of the episodes that are still running.
        """
        sides = {each.side for each in outcomes}
        self._sides |= sides
        self._final_results.update(filter(_is_decided, map(_result_by_sign, outcomes)))
        self._endings += 1
        self._lone_endings += len(sides) == 1
        judged = []
        if len(sides) > 1 and self._lone_endings <= _MAX_LONE_ENDINGS * self._endings:
            for games in _split_by_first_tick(outcomes):
                judged += self._compare(games)
        else:
            for outcome in outcomes:
                self._waiting[outcome.first_tick].append(outcome)
        if self._waiting:
            for first_tick in sorted(self._waiting.keys() - running_since()):
                judged += self._compare(self._waiting.pop(first_tick))
        return judged

    def forget_running_games(self) -> None:
        """Call this when the scene is reset."""
        self._waiting.clear()

    def _compare(self, outcomes: Sequence[Outcome]) -> list[Judged]:
        by_side = defaultdict[Hashable, list[Outcome]](list)
        for outcome in outcomes:
            by_side[outcome.side].append(outcome)
        if len(by_side) == 1:
            return [(each, self._judge_alone(each)) for each in outcomes]

        # A final reward that dwarfs all earlier ones is the result. Otherwise the returns are.
        last_rewards = [each.last_reward for each in outcomes]
        gap = max(last_rewards) - min(last_rewards)
        value = attrgetter("total")
        if gap > 2 * max(each.earlier_peak for each in outcomes):
            value = attrgetter("last_reward")
            self._final_gap = max(self._final_gap, gap)
            margin = 0.0
        else:
            margin = _DRAW_SHARE * self._final_gap  # such as one more move's time penalty

        judged: list[Judged] = []
        for side, own in by_side.items():
            rivals = [
                _resampled(sorted(others, key=value, reverse=True), len(own))
                for other_side, others in by_side.items()
                if other_side != side
            ]
            pooled = sorted((each for team in rivals for each in team), key=value, reverse=True)
            for index, outcome in enumerate(sorted(own, key=value)):
                result = _result(outcome, pooled[index], value, margin)
                points = fmean(_result(outcome, team[index], value, margin) for team in rivals)
                is_timeout = result == DRAW and not outcome.is_terminated
                judged.append((outcome, GameResult(result, points, is_timeout)))
        return judged

    def _judge_alone(self, outcome: Outcome) -> GameResult | None:
        """Go by ML-Agents' rule, the last reward's sign, if the scene is seen to follow it."""
        if len(self._sides) != 2 or self._final_results != {WIN, LOSS}:
            return None
        result = _result_by_sign(outcome)
        return GameResult(result, result, is_timeout=not outcome.is_terminated)


def result_of_last_reward(last_reward: float, *, is_terminated: bool) -> float:
    """Judge an episode that has no opponent. Max Step is a draw."""
    if not is_terminated or last_reward == 0:
        return DRAW
    return WIN if last_reward > 0 else LOSS


def expected_result(rating: float, opponent_rating: float) -> float:
    """Return Elo's expected points, from 0 for a sure loss to 1 for a sure win."""
    return float(1 / (1 + 10 ** min((opponent_rating - rating) / 400, 300)))


def _result(
    own: Outcome, rival: Outcome, value: Callable[[Outcome], float], margin: float
) -> float:
    if not (own.is_terminated or rival.is_terminated):
        # At Max Step, small rewards for effort decide nothing. Points won from the other side do.
        if own.total * rival.total >= 0:
            return DRAW
        value = attrgetter("total")
    if math.isclose(value(own), value(rival), rel_tol=_ROUNDING, abs_tol=margin):
        return DRAW
    return WIN if value(own) > value(rival) else LOSS


def _result_by_sign(outcome: Outcome) -> float:
    stands_out = abs(outcome.last_reward) > 2 * outcome.earlier_peak
    last_reward = outcome.last_reward if stands_out else 0.0
    return result_of_last_reward(last_reward, is_terminated=outcome.is_terminated)


def _is_decided(result: float) -> bool:
    return result != DRAW


def _split_by_first_tick(outcomes: Sequence[Outcome]) -> Iterator[Sequence[Outcome]]:
    """Tell games of different lengths apart, unless the sides begin at different ticks."""
    by_first_tick = defaultdict[int, list[Outcome]](list)
    for outcome in outcomes:
        by_first_tick[outcome.first_tick].append(outcome)
    if all(len({each.side for each in games}) > 1 for games in by_first_tick.values()):
        yield from by_first_tick.values()
    else:
        yield outcomes


def _resampled(outcomes: Sequence[Outcome], count: int) -> list[Outcome]:
    """Take evenly spaced outcomes, since sides may have different numbers of agents."""
    return [outcomes[(2 * index + 1) * len(outcomes) // (2 * count)] for index in range(count)]
