"""Who won a game, for self-play and for matches.

Unity does not say which agents play each other. Episodes that end at one tick are taken to be of
the same games, and so are those that began at one tick if the sides drop out one after another.
Where several arenas keep time, each side lists them in the same order. If that order is lost, one
side's best result is paired with the other's worst, which is exact if each game has the same total.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import add, attrgetter
from statistics import fmean
from typing import NamedTuple

from trainer_service.core.protocol import Contestant

WIN = 1.0
DRAW = 0.5
LOSS = 0.0

_MAX_LONE_ENDINGS = 0.1  # With a larger share, the sides of a game do not end together.
_DRAW_SHARE = 0.05  # Outcomes within this share of the gap between a win and a loss are a draw.
_ROUNDING = 1e-5


@dataclass(slots=True, eq=False)
class Outcome:
    """How a game ended for one agent, or for one group. All rewards include the group's.

    Attributes:
        side: A team, or a behaviour if all agents share a team.
        total: The return.
        earlier_peak: The size of the largest reward before the last.
        is_terminated: False if Max Step ended the game.
        contestant: Who played, if the caller wants to know each result's opponents.
    """

    side: Hashable
    first_tick: int
    total: float
    last_reward: float
    earlier_peak: float
    is_terminated: bool
    contestant: Contestant | None = None


class GameResult(NamedTuple):
    """An outcome compared with those of the other sides.

    Attributes:
        result: `WIN` against every other side, `LOSS` against any side, and otherwise `DRAW`.
        points: The mean result against each other side, so that equal players average a half.
        margin: By how much reward the game was won, as a mean over the other sides. A loss has a
            negative margin, and a draw has 0.
        is_timeout: Whether the result is a draw only because Max Step ended the game.
        opponents: The other sides' contestants, if they are known.
    """

    result: float
    points: float
    margin: float
    is_timeout: bool = False
    opponents: tuple[Contestant, ...] = ()


Judged = tuple[Outcome, GameResult | None]
"""An outcome with its result, which is None if the opponents cannot be identified."""


_Value = Callable[[Outcome], float]
_TOTAL: _Value = attrgetter("total")
_LAST_REWARD: _Value = attrgetter("last_reward")


class _Pairing(NamedTuple):
    """An outcome, and the outcomes that are taken to be of the same game."""

    outcome: Outcome
    rivals: Sequence[Outcome]  # one from each other side
    best_rival: Outcome


class GameJudge:
    """Compares the outcomes in one player's scene, and learns how the scene rewards a win."""

    def __init__(self) -> None:
        self._waiting: dict[int, list[Outcome]] = defaultdict(list)  # by first tick
        self._sides: set[Hashable] = set()
        self._endings = 0
        self._lone_endings = 0
        self._final_gap = 0.0  # the widest gap between a winner's and a loser's final reward
        self._final_results: set[float] = set()  # `WIN` and `LOSS`, once a final reward shows each

    def judge(
        self, outcomes: Sequence[Outcome], running_since: Callable[[], Collection[int]]
    ) -> list[Judged]:
        """Take one tick's outcomes, and return all outcomes that can now be judged.

        Args:
            running_since: Returns the first ticks of the episodes that are still running.
        """
        sides = {each.side for each in outcomes}
        self._sides |= sides
        self._final_results |= set(map(_result_by_sign, outcomes)) - {DRAW}
        self._endings += 1
        if len(sides) == 1:
            self._lone_endings += 1
        do_sides_end_together = self._lone_endings <= _MAX_LONE_ENDINGS * self._endings
        judged = []
        if len(sides) > 1 and do_sides_end_together:
            for games in _split_by_first_tick(outcomes):
                judged += self._compare(games, are_in_order=True)
        else:
            for outcome in outcomes:
                self._waiting[outcome.first_tick].append(outcome)
        if self._waiting:
            for first_tick in sorted(self._waiting.keys() - running_since()):
                judged += self._compare(self._waiting.pop(first_tick), are_in_order=False)
        return judged

    def forget_running_games(self) -> None:
        """Drop the outcomes that wait for their opponents, because the scene has been reset."""
        self._waiting.clear()

    def _compare(self, outcomes: Sequence[Outcome], *, are_in_order: bool) -> list[Judged]:
        by_side: dict[Hashable, list[Outcome]] = defaultdict(list)
        for outcome in outcomes:
            by_side[outcome.side].append(outcome)
        if len(by_side) == 1:
            return [(each, self._judge_alone(each)) for each in outcomes]

        value = _TOTAL
        if _last_rewards_decide(outcomes):
            value = _LAST_REWARD
            self._final_gap = max(self._final_gap, _spread(map(value, outcomes)))
        sides = list(by_side.values())
        if are_in_order and not _are_out_of_order(sides, value):
            pairings = _pair_in_order(sides, value)
        else:
            pairings = _pair_by_rank(sides, value)
        judged: list[Judged] = []
        for outcome, rivals, best_rival in pairings:
            result = self._result(outcome, best_rival, value)
            by_rival = {rival: self._result(outcome, rival, value) for rival in rivals}
            decided = [rival for rival in rivals if by_rival[rival] != DRAW]
            margin = sum(value(outcome) - value(rival) for rival in decided) / len(rivals)
            is_timeout = result == DRAW and not outcome.is_terminated
            opponents = tuple(rival.contestant for rival in rivals if rival.contestant)
            points = fmean(by_rival.values())
            judged.append((outcome, GameResult(result, points, margin, is_timeout, opponents)))
        return judged

    def _result(self, own: Outcome, rival: Outcome, value: _Value) -> float:
        is_timeout = not (own.is_terminated or rival.is_terminated)
        margin = 0.0
        if is_timeout or value is _TOTAL:
            margin = _DRAW_SHARE * self._final_gap  # such as one more move's time penalty
        # At Max Step, small rewards for effort decide nothing. Points won from the other side do.
        if is_timeout and value is _TOTAL and own.total * rival.total >= 0:
            return DRAW
        if math.isclose(value(own), value(rival), rel_tol=_ROUNDING, abs_tol=margin):
            return DRAW
        return WIN if value(own) > value(rival) else LOSS

    def _judge_alone(self, outcome: Outcome) -> GameResult | None:
        """Judge by the last reward's sign, as ML-Agents does, if the scene follows that rule."""
        if len(self._sides) != 2 or self._final_results != {WIN, LOSS}:
            return None
        result = _result_by_sign(outcome)
        margin = 0.0 if result == DRAW else 2 * outcome.last_reward
        return GameResult(result, result, margin, is_timeout=not outcome.is_terminated)


def result_of_last_reward(last_reward: float, *, is_terminated: bool) -> float:
    """Judge an episode that has no opponent. Max Step is a draw."""
    if not is_terminated or last_reward == 0:
        return DRAW
    return WIN if last_reward > 0 else LOSS


def expected_result(rating: float, opponent_rating: float) -> float:
    """Return Elo's expected points, from 0 for a sure loss to 1 for a sure win."""
    return float(1 / (1 + 10 ** min((opponent_rating - rating) / 400, 300)))


def _last_rewards_decide(outcomes: Sequence[Outcome]) -> bool:
    """Whether the last rewards decide a game, as ML-Agents asks, rather than the returns."""
    highest = max(map(_LAST_REWARD, outcomes))
    lowest = min(map(_LAST_REWARD, outcomes))
    gap = highest - lowest
    peak = max(each.earlier_peak for each in outcomes)
    if gap > 2 * peak:
        return True
    # A final prize and penalty decide too, unless they end a series of rounds that each had both.
    is_prize_and_penalty = min(highest, -lowest) > gap / 10
    mean_earlier_return = fmean(each.total - each.last_reward for each in outcomes)
    do_earlier_rewards_cancel = abs(mean_earlier_return) < peak / 10
    return is_prize_and_penalty and not do_earlier_rewards_cancel and gap >= peak / 2


def _are_out_of_order(sides: Sequence[Sequence[Outcome]], value: _Value) -> bool:
    """Whether two sides' results always add up to the same, but only if paired by rank."""
    if len(sides) != 2 or len(sides[0]) != len(sides[1]):
        return False
    ours = [value(outcome) for outcome in sides[0]]
    theirs = [value(outcome) for outcome in sides[1]]
    rounding = _ROUNDING * _spread([*ours, *theirs])
    sums_by_rank = map(add, sorted(ours), sorted(theirs, reverse=True))
    sums_in_order = map(add, ours, theirs)
    return _spread(sums_by_rank) <= rounding and _spread(sums_in_order) > rounding


def _pair_in_order(sides: Sequence[Sequence[Outcome]], value: _Value) -> Iterator[_Pairing]:
    """Pair each side's first outcome with the other sides' first outcomes, and so on."""
    for own in sides:
        others = [_resampled(side, len(own)) for side in sides if side is not own]
        for outcome, *rivals in zip(own, *others, strict=True):
            yield _Pairing(outcome, rivals, max(rivals, key=value))


def _pair_by_rank(sides: Sequence[Sequence[Outcome]], value: _Value) -> Iterator[_Pairing]:
    """Pair each side's worst outcome with the other sides' best outcomes, and so on."""
    for own in sides:
        best_first = (sorted(side, key=value, reverse=True) for side in sides if side is not own)
        others = [_resampled(side, len(own)) for side in best_first]
        pooled = sorted(chain(*others), key=value, reverse=True)
        for index, outcome in enumerate(sorted(own, key=value)):
            yield _Pairing(outcome, [side[index] for side in others], pooled[index])


def _spread(values: Iterable[float]) -> float:
    ordered = sorted(values)
    return ordered[-1] - ordered[0]


def _result_by_sign(outcome: Outcome) -> float:
    """Judge by the last reward, if that stands out from the episode's earlier rewards."""
    stands_out = abs(outcome.last_reward) > 2 * outcome.earlier_peak
    last_reward = outcome.last_reward if stands_out else 0.0
    return result_of_last_reward(last_reward, is_terminated=outcome.is_terminated)


def _split_by_first_tick(outcomes: Sequence[Outcome]) -> Iterator[Sequence[Outcome]]:
    """Tell games of different lengths apart, unless the sides begin at different ticks."""
    by_first_tick: dict[int, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        by_first_tick[outcome.first_tick].append(outcome)
    if all(len({each.side for each in games}) > 1 for games in by_first_tick.values()):
        yield from by_first_tick.values()
    else:
        yield outcomes


def _resampled(outcomes: Sequence[Outcome], count: int) -> list[Outcome]:
    """Take evenly spaced outcomes, since sides may have different numbers of agents."""
    return [outcomes[(2 * index + 1) * len(outcomes) // (2 * count)] for index in range(count)]
