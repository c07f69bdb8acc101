"""Self-play across a run: whose turn it is to learn, and whom each player faces."""

import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from trainer_service.core.errors import ProtocolError
from trainer_service.core.protocol import (
    LATEST,
    Brain,
    Delivery,
    Game,
    LearnerMessage,
    Lineup,
    Opponents,
)
from trainer_service.learner.ingest.connection import Connection
from trainer_service.learner.self_play.opponent_pool import OpponentPool, expected_result
from trainer_service.storage.metadata import SelfPlayState

log = logging.getLogger(__name__)

MAX_TEAMS = 1024


@dataclass
class _Venue:
    """One worker's players. The first two mappings are by behaviour, and then by player."""

    facing: dict[str, dict[int, int]] = field(default_factory=dict)  # a snapshot's number
    played: defaultdict[str, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    sent: dict[str, set[int]] = field(default_factory=dict)  # the snapshots that it has


class League:
    """Knows every behaviour's teams. Those without `self_play` learn whoever's turn it is."""

    def __init__(self, seed: int, learning_team: int | None) -> None:
        """Start with no teams.

        Args:
            seed: For the choice of opponents.
            learning_team: From a checkpoint. Otherwise the first that is seen begins.
        """
        self._rng, self._learning_team = np.random.default_rng(seed), learning_team
        self._lock = threading.Lock()
        self._ladders: dict[str, OpponentPool] = {}
        self._brains: list[Brain] = []  # in the order in which they were first seen
        self._finished: set[str] = set()
        self._venues: dict[Connection, _Venue] = {}
        self._unanswered_steps = 0  # of opponents, since the learning team's last

    def enter(self, behavior: str, ladder: OpponentPool) -> None:
        """Put a behaviour under self-play.

        Args:
            behavior: Its name.
            ladder: With at least one snapshot.
        """
        with self._lock:
            self._ladders[behavior] = ladder

    def meet(self, connection: Connection, brains: Iterable[Brain]) -> None:
        """Learn of a worker's teams, and tell it who plays them.

        Args:
            connection: The worker's.
            brains: Those that it has just announced.

        Raises:
            ProtocolError: There are too many.
        """
        with self._lock:
            venue, has_new_team = self._venues.setdefault(connection, _Venue()), False
            for brain in brains:
                if brain not in self._brains:
                    self._add(brain)
                    has_new_team |= brain.behavior in self._ladders
                if brain.behavior in self._ladders:
                    venue.facing.setdefault(brain.behavior, {})
            for each in self._venues if has_new_team else [connection]:
                self._deal(each)

    def leave(self, connection: Connection) -> None:
        """Forget a worker.

        Args:
            connection: One whose stream has ended.
        """
        with self._lock:
            self._venues.pop(connection, None)

    def hear(
        self, connection: Connection, delivery: Delivery, step: int, weights: bytes | None
    ) -> list[float]:
        """Rate a delivery's games, and then take a snapshot, swap or change team as is due.

        Args:
            connection: Where it came from.
            delivery: Of any behaviour.
            step: That behaviour's, after the delivery.
            weights: Its policy, or None if it has finished training.

        Returns:
            Its rating after each game.
        """
        if (ladder := self._ladders.get(name := delivery.behavior)) is None:
            return []
        with self._lock:
            ratings = []
            if weights is None:
                self._finished.add(name)
            else:
                ratings = [self._rate(ladder, game) for game in delivery.games]
                ladder.save_if_due(step, weights)
                ladder.turn_steps += delivery.decisions
            self._unanswered_steps += sum(delivery.opponent_decisions.values())
            if delivery.decisions:
                self._unanswered_steps = 0
            if self._is_turn_over(name):
                self._change_team()
            elif connection in self._venues:
                self._swap_if_due(connection, name, delivery.opponent_decisions)
            return ratings

    def state(self, behavior: str) -> tuple[SelfPlayState | None, Mapping[int, bytes]]:
        """Return what a behaviour's checkpoint is to keep, and the weights of its snapshots.

        Args:
            behavior: Any.
        """
        with self._lock:
            if (own := self._ladders.get(behavior)) is None:
                return None, {}
            ratings, team = dict(own.ratings), self._learning_team
            return SelfPlayState(ratings, own.saved_step, team, own.turn_steps), dict(own.pool)

    def rating(self, behavior: str) -> float | None:
        """Return a behaviour's ELO, if it is under self-play.

        Args:
            behavior: Any.
        """
        return self._ladders[behavior].ratings[LATEST] if behavior in self._ladders else None

    def _add(self, brain: Brain) -> None:
        if len(self._brains) >= MAX_TEAMS:
            raise ProtocolError(f"A run may have up to {MAX_TEAMS:,} teams.")
        self._brains.append(brain)
        if brain.behavior in self._ladders:
            if self._learning_team is None:
                self._learning_team = brain.team
        elif sum(known.behavior == brain.behavior for known in self._brains) == 2:
            log.warning(
                "%r has several teams. Without self-play they share one policy.", brain.behavior
            )

    def _rate(self, ladder: OpponentPool, game: Game) -> float:
        """Move the rating as ML-Agents does, with K = 1, but once for each opponent's share."""
        shares = [
            (self._ladders[name].ratings, number, ticks)
            for name, number, ticks in game.opponents
            if ticks and name in self._ladders and number in self._ladders[name].ratings
        ]
        rating, total = ladder.ratings[LATEST], sum(ticks for *_, ticks in shares)
        changes = [
            ticks / total * (game.result - expected_result(rating, ratings[number]))
            for ratings, number, ticks in shares
        ]
        for (ratings, number, _), change in zip(shares, changes, strict=True):
            ladder.ratings[LATEST] += change
            ratings[number] -= change
        return ladder.ratings[LATEST]

    def _teams_to_train(self) -> list[int]:
        training = self._ladders.keys() - self._finished
        return list(dict.fromkeys(team for name, team in self._brains if name in training))

    def _is_turn_over(self, behavior: str) -> bool:
        ladder = self._ladders[behavior]
        learners = {name for name, team in self._brains if team == self._learning_team}
        learners &= self._ladders.keys()
        if learners and learners <= self._finished:
            return bool(self._teams_to_train())
        # A team that has left the scene, or was only in a resumed run's, takes no steps.
        is_absent = all(
            self._unanswered_steps >= e.settings.turn_steps for e in self._ladders.values()
        )
        return is_absent or (
            behavior in learners and ladder.turn_steps >= ladder.settings.turn_steps
        )

    def _change_team(self) -> None:
        teams, before = self._teams_to_train(), self._learning_team
        self._unanswered_steps = 0
        for ladder in self._ladders.values():
            ladder.turn_steps = 0
        if len({team for name, team in self._brains if name in self._ladders}) == 1 and teams == [
            before
        ]:
            log.warning("Self-play has only one team. Set the Team Id of its opponents in Unity.")
        later = teams[teams.index(before) + 1 :] if before in teams else []
        self._learning_team = next(iter([*later, *teams]), before)
        if self._learning_team != before:
            log.debug("Team %d learns from now on.", self._learning_team)
            for connection in self._venues:
                self._deal(connection)

    def _swap_if_due(self, connection: Connection, name: str, played: Mapping[int, int]) -> None:
        venue, ladder = self._venues[connection], self._ladders[name]
        facing, counts = venue.facing.get(name, {}), venue.played[name]
        counts.update({player: played[player] for player in played.keys() & facing})
        due = [player for player, steps in counts.items() if steps >= ladder.settings.swap_steps]
        for player in due:
            facing[player] = self._draw(name)
            counts[player] %= ladder.settings.swap_steps
        if due:
            self._post(connection)

    def _deal(self, connection: Connection) -> None:
        """Give each of a worker's players new opponents."""
        venue = self._venues[connection]
        for name in venue.facing:
            venue.facing[name] = {player: self._draw(name) for player in connection.hello.players}
        venue.played.clear()
        if venue.facing:
            self._post(connection)

    def _draw(self, behavior: str) -> int:
        opposes = any(n == behavior and team != self._learning_team for n, team in self._brains)
        return self._ladders[behavior].draw(self._rng) if opposes else LATEST

    def _post(self, connection: Connection) -> None:
        assert self._learning_team is not None
        venue, opponents = self._venues[connection], {}
        for name, facing in venue.facing.items():
            in_use, pool = set(facing.values()) - {LATEST}, self._ladders[name].pool
            lacking = in_use - venue.sent.get(name, set())
            opponents[name] = Opponents(dict(facing), {number: pool[number] for number in lacking})
            venue.sent[name] = in_use
        connection.post(LearnerMessage(lineup=Lineup(self._learning_team, opponents)))
