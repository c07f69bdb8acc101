"""Who beats whom under self-play, from the games of training.

Only the learning policy plays, and only against older policies. So a snapshot's results against
older ones are those of the policy on its way to that snapshot.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from trainer_service.core.protocol import ERRATIC_SNAPSHOT, LATEST_SNAPSHOT, Contestant, Game
from trainer_service.core.scoring.confidence import Estimate, estimate_share
from trainer_service.core.scoring.games import DRAW, expected_result
from trainer_service.core.scoring.tally import Games
from trainer_service.core.stats.run_stats import Matchup
from trainer_service.diagnostics.evidence import Cycle
from trainer_service.learner.self_play.opponent_pool import OpponentPool

_MAX_COMPARED = 12  # snapshots of one pool, since the work grows with their square
_PRIOR_GAMES = 30  # What the Elo ratings expect counts as this many games.
_MIN_MIRROR_GAMES = 20
_CLEAR_LEAD = 0.03  # Among so many pairs, some would be past an even share by chance.


class _Result(NamedTuple):
    step: int
    share: Estimate


class Results:
    """Keeps the pools' ratings and records, and answers questions about them."""

    def __init__(self, pools: Mapping[str, OpponentPool]) -> None:
        """The league adds to `pools` as behaviours appear."""
        self._pools = pools

    def record(self, behavior: str, game: Game) -> float | None:
        """Record a self-play behaviour's game, and return its new rating if the game is rated."""
        pool = self._pools[behavior]
        pool.count_game(game.result)
        if any(each.snapshot == ERRATIC_SNAPSHOT for each in game.opponents):
            return None  # Such an opponent has no strength of its own to rate.
        opponents = list(filter(self._is_rated, game.opponents))
        for opponent in opponents:
            by_team = pool.records[LATEST_SNAPSHOT][opponent]
            by_team[game.team] = by_team.get(game.team, Games()) + Games.by_margin(game.margin)
        if game.result is None:
            return None
        # Elo's rule with K = 1, as in ML-Agents, shared among the opponents.
        own = Contestant(behavior)
        changes = [(game.result - self._expected(own, each)) / len(opponents) for each in opponents]
        for (name, number), change in zip(opponents, changes, strict=True):
            pool.ratings[LATEST_SNAPSHOT] += change
            self._pools[name].ratings[number] -= change
        return pool.ratings[LATEST_SNAPSHOT]

    def share(self, own: Contestant, opponent: Contestant) -> Estimate:
        """Estimate a share of the points. With few games, it is what the ratings expect."""
        points = _PRIOR_GAMES * self._expected(own, opponent)
        games = _PRIOR_GAMES
        if measured := self._measured(own, opponent):
            points += measured.mean * measured.samples
            games += measured.samples
        elif measured := self._measured(opponent, own):
            points += (1 - measured.mean) * measured.samples
            games += measured.samples
        return estimate_share(points, games)

    def worst_share(self, own: Contestant, rivals: Sequence[str]) -> Estimate:
        """Return a policy's share against its hardest opponent of these behaviours."""
        opponents = [*self._opponents(rivals), *map(Contestant, rivals)]
        shares = [self.share(own, opponent) for opponent in opponents if opponent != own]
        return min(shares, key=lambda share: share.mean, default=Estimate(DRAW, None, None, 0))

    def matchups(self, behavior: str, rivals: Sequence[str], step: int) -> list[Matchup]:
        """List the pairs that have played, by opponent and then by policy, oldest first."""
        policies = self._policies(behavior, step)
        return [
            Matchup(own_step, self._name(opponent, behavior), share.mean, share.samples)
            for opponent in self._opponents(rivals)
            for own, own_step in policies.items()
            if (share := self._measured(own, opponent))
        ]

    def cycle(self, behavior: str, rivals: Sequence[str], step: int) -> Cycle | None:
        """Find an opponent that the policy once clearly beat, and has lately clearly lost to."""
        policies = self._policies(behavior, step)
        lately = list(policies.values())[len(policies) // 2]
        cycles = []
        for opponent in self._opponents(rivals):
            results = [
                _Result(own_step, share)
                for own, own_step in policies.items()
                if (share := self._measured(own, opponent))
            ]
            name = self._name(opponent, behavior)
            cycles += [
                Cycle(name, won.step, won.share.mean, lost.step, lost.share.mean)
                for won, lost in combinations(results, 2)
                if lost.step >= lately and _is_reversal(won.share, lost.share)
            ]
        return max(cycles, key=lambda each: each.won_share - each.lost_share, default=None)

    def _measured(self, own: Contestant, opponent: Contestant) -> Estimate | None:
        """Return the weighted share that a policy took as it learned, if it met the opponent."""
        if opponent.snapshot == LATEST_SNAPSHOT and own.snapshot != LATEST_SNAPSHOT:
            return None  # That record is of the opponent as it was then.
        by_team = self._games(own, opponent)
        if not by_team:
            return None
        mirrored = self._games(own, Contestant(own.behavior))
        total = sum(by_team.values(), Games())
        share = total.weighted_share
        # Take out the advantage of a side, such as the first move, as games against itself show it.
        advantage = sum(
            games.count / total.count * (mirrored[team].weighted_share.mean - DRAW)
            for team, games in by_team.items()
            if team in mirrored and mirrored[team].count >= _MIN_MIRROR_GAMES
        )
        fair_share = min(1.0, max(0.0, share.mean - advantage))
        return estimate_share(fair_share * share.samples, share.samples)

    def _games(self, own: Contestant, opponent: Contestant) -> dict[int, Games]:
        """By team. The present policy may have played little, so it has the newest record too."""
        pool = self._pools[own.behavior]
        numbers = [own.snapshot]
        if own.snapshot == LATEST_SNAPSHOT and pool.snapshots:
            numbers.append(max(pool.snapshots))
        by_team: dict[int, Games] = {}
        for number in pool.records.keys() & numbers:
            for team, games in pool.records[number].get(opponent, {}).items():
                by_team[team] = by_team.get(team, Games()) + games
        return by_team

    def _policies(self, behavior: str, step: int) -> dict[Contestant, int]:
        """Return the step of each compared snapshot, and last of the present policy."""
        pool = self._pools[behavior]
        steps = {number: pool.steps[number] for number in _compared(pool)}
        steps = {number: each for number, each in steps.items() if each < step}
        steps[LATEST_SNAPSHOT] = step
        return {Contestant(behavior, number): each for number, each in steps.items()}

    def _opponents(self, behaviors: Sequence[str]) -> Iterator[Contestant]:
        for name in behaviors:
            pool = self._pools[name]
            yield from (Contestant(name, number) for number in (*pool.outside, *_compared(pool)))

    def _name(self, opponent: Contestant, behavior: str) -> str:
        pool = self._pools[opponent.behavior]
        if opponent.snapshot in pool.outside:
            return pool.outside[opponent.snapshot].name
        owner = "" if opponent.behavior == behavior else f"{opponent.behavior} at "
        return f"{owner}step {pool.steps[opponent.snapshot]:,}"

    def _is_rated(self, contestant: Contestant) -> bool:
        pool = self._pools.get(contestant.behavior)
        return pool is not None and contestant.snapshot in pool.ratings

    def _expected(self, own: Contestant, opponent: Contestant) -> float:
        ratings = (self._pools[name].ratings[number] for name, number in (own, opponent))
        return expected_result(*ratings)


def _compared(pool: OpponentPool) -> list[int]:
    numbers = list(pool.snapshots)
    count = min(len(numbers), _MAX_COMPARED)
    return [numbers[round(place)] for place in np.linspace(0, len(numbers) - 1, count)]


def _is_reversal(earlier: Estimate, later: Estimate) -> bool:
    assert earlier.low is not None
    assert later.high is not None
    return earlier.low > DRAW + _CLEAR_LEAD and later.high < DRAW - _CLEAR_LEAD
