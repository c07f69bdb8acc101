"""Self-play across a run: which team learns, and which opponents each player faces."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from trainer_service.core.errors import ProtocolError
from trainer_service.core.protocol import (
    LATEST_SNAPSHOT,
    Brain,
    Delivery,
    LearnerMessage,
    Lineup,
    Opponents,
    Share,
)
from trainer_service.core.scoring.games import expected_result
from trainer_service.core.scoring.score import Score
from trainer_service.core.stats.run_stats import SelfPlayStats
from trainer_service.learner.ingest.connection import Connection
from trainer_service.learner.self_play.opponent_pool import OpponentPool
from trainer_service.runs.metadata import SelfPlayState

log = logging.getLogger(__name__)

MAX_TEAMS = 1024


@dataclass
class _WorkerOpponents:
    """The opponents of one worker's players. Each mapping is keyed by behaviour first."""

    facing: dict[str, dict[int, int]] = field(default_factory=dict)  # snapshot number, by player
    played: defaultdict[str, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    sent: dict[str, set[int]] = field(default_factory=dict)  # snapshots that the worker has


class League:
    """Knows every behaviour's teams. A behaviour without `self_play` always learns."""

    def __init__(self, seed: int, learning_team: int | None) -> None:
        """Without a learning team from a checkpoint, the first team to appear begins."""
        self._rng = np.random.default_rng(seed)
        self._learning_team = learning_team
        self._pools: dict[str, OpponentPool] = {}
        self._brains: list[Brain] = []  # in the order in which they were first seen
        self._finished: set[str] = set()
        self._workers: dict[Connection, _WorkerOpponents] = {}
        self._opponent_steps_in_a_row = 0  # since the learning team's last step

    def add_behavior(self, behavior: str, pool: OpponentPool) -> None:
        """Put a behaviour under self-play. Its pool must have a snapshot."""
        self._pools[behavior] = pool

    def add_teams(self, connection: Connection, brains: Iterable[Brain]) -> None:
        """Register the teams that a worker has announced, and send it a lineup."""
        worker = self._workers.setdefault(connection, _WorkerOpponents())
        has_new_team = False
        for brain in brains:
            if brain not in self._brains:
                self._add_team(brain)
                if brain.behavior in self._pools:
                    has_new_team = True
            if brain.behavior in self._pools:
                worker.facing.setdefault(brain.behavior, {})
        recipients = list(self._workers) if has_new_team else [connection]
        for recipient in recipients:
            self._assign_opponents(recipient)

    def remove_worker(self, connection: Connection) -> None:
        self._workers.pop(connection, None)

    def record(
        self, connection: Connection, delivery: Delivery, step: int, weights: bytes | None
    ) -> list[float]:
        """Rate a delivery's games, then add a snapshot, swap opponents or change team if due.

        Args:
            step: The behaviour's step after the delivery.
            weights: The behaviour's policy, or None if it has finished training.

        Returns:
            The behaviour's rating after each game that has a result.
        """
        name = delivery.behavior
        pool = self._pools.get(name)
        if pool is None:
            return []
        ratings = []
        if weights is None:
            self._finished.add(name)
        else:
            for result, shares in delivery.games:
                pool.count_game(result)
                if result is not None:
                    ratings.append(self._update_ratings(pool, result, shares))
            pool.add_snapshot_if_due(step, weights)
            pool.turn_steps += delivery.decisions
        self._opponent_steps_in_a_row += sum(delivery.opponent_decisions.values())
        if delivery.decisions:
            self._opponent_steps_in_a_row = 0
        if self._is_turn_over(name):
            self._change_team()
        elif connection in self._workers:
            self._swap_if_due(connection, name, delivery.opponent_decisions)
        return ratings

    def state(self, behavior: str) -> tuple[SelfPlayState | None, Mapping[int, bytes]]:
        """Return a behaviour's self-play state and snapshots, for its checkpoint."""
        if (pool := self._pools.get(behavior)) is None:
            return None, {}
        state = SelfPlayState(
            ratings=dict(pool.ratings),
            saved_step=pool.saved_step,
            learning_team=self._learning_team,
            turn_steps=pool.turn_steps,
            games=pool.games,
            decided_games=pool.decided_games,
            results=list(pool.results),
        )
        return state, dict(pool.snapshots)

    def describe(self, behavior: str) -> SelfPlayStats | None:
        if (pool := self._pools.get(behavior)) is None:
            return None
        teams = sorted(team for name, team in self._brains if name == behavior)
        ratings = [pool.ratings[number] for number in pool.snapshots]
        return SelfPlayStats(teams, ratings, self._learning_team)

    def rating(self, behavior: str) -> float | None:
        """Return a behaviour's Elo rating, if it is under self-play."""
        return self._pools[behavior].ratings[LATEST_SNAPSHOT] if behavior in self._pools else None

    def score(self, behavior: str) -> Score | None:
        """Return a behaviour's rating with its interval, unless its games have no winners."""
        return self._pools[behavior].score()

    def games_without_winner(self, behavior: str) -> int:
        """Return how many games have ended, or 0 if enough of them have had a winner."""
        pool = self._pools.get(behavior)
        return pool.games if pool and not pool.has_winners else 0

    def _add_team(self, brain: Brain) -> None:
        if len(self._brains) >= MAX_TEAMS:
            raise ProtocolError(f"A run may have up to {MAX_TEAMS:,} teams.")
        self._brains.append(brain)
        if brain.behavior in self._pools:
            if self._learning_team is None:
                self._learning_team = brain.team
        elif sum(known.behavior == brain.behavior for known in self._brains) == 2:
            log.warning(
                "%r has several teams. Without self-play they share one policy.", brain.behavior
            )

    def _update_ratings(
        self, pool: OpponentPool, result: float, opponents: Iterable[Share]
    ) -> float:
        """Apply Elo's rule with K = 1, as ML-Agents does, weighting opponents by their ticks."""
        shares = [
            (self._pools[name].ratings, number, ticks)
            for name, number, ticks in opponents
            if ticks and name in self._pools and number in self._pools[name].ratings
        ]
        rating = pool.ratings[LATEST_SNAPSHOT]
        total = sum(ticks for *_, ticks in shares)
        changes = [
            ticks / total * (result - expected_result(rating, ratings[number]))
            for ratings, number, ticks in shares
        ]
        for (ratings, number, _), change in zip(shares, changes, strict=True):
            pool.ratings[LATEST_SNAPSHOT] += change
            ratings[number] -= change
        return pool.ratings[LATEST_SNAPSHOT]

    def _teams_to_train(self) -> list[int]:
        training = self._pools.keys() - self._finished
        return list(dict.fromkeys(team for name, team in self._brains if name in training))

    def _is_turn_over(self, behavior: str) -> bool:
        pool = self._pools[behavior]
        learners = {name for name, team in self._brains if team == self._learning_team}
        learners &= self._pools.keys()
        if learners and learners <= self._finished:
            return bool(self._teams_to_train())
        # The learning team takes no steps if it has left the scene, perhaps before a resume.
        longest_turn = max(each.settings.team_change_steps for each in self._pools.values())
        if self._opponent_steps_in_a_row >= longest_turn:
            return True
        return behavior in learners and pool.turn_steps >= pool.settings.team_change_steps

    def _change_team(self) -> None:
        teams = self._teams_to_train()
        before = self._learning_team
        self._opponent_steps_in_a_row = 0
        for pool in self._pools.values():
            pool.turn_steps = 0
        all_teams = {team for name, team in self._brains if name in self._pools}
        if len(all_teams) == 1 and teams == [before]:
            log.warning("Self-play has only one team. Set the Team Id of its opponents in Unity.")
        if before in teams:
            self._learning_team = teams[(teams.index(before) + 1) % len(teams)]
        elif teams:
            self._learning_team = teams[0]
        if self._learning_team != before:
            log.debug("Team %d learns from now on.", self._learning_team)
            for connection in self._workers:
                self._assign_opponents(connection)

    def _swap_if_due(self, connection: Connection, name: str, played: Mapping[int, int]) -> None:
        worker = self._workers[connection]
        pool = self._pools[name]
        facing = worker.facing.get(name, {})
        counts = worker.played[name]
        counts.update({player: played[player] for player in played.keys() & facing})
        swapping = [player for player, steps in counts.items() if steps >= pool.settings.swap_steps]
        for player in swapping:
            facing[player] = self._sample_opponent(name)
            counts[player] %= pool.settings.swap_steps
        if swapping:
            self._send_lineup(connection)

    def _assign_opponents(self, connection: Connection) -> None:
        worker = self._workers[connection]
        for name in worker.facing:
            worker.facing[name] = {
                player: self._sample_opponent(name) for player in connection.hello.players
            }
        worker.played.clear()
        if worker.facing:
            self._send_lineup(connection)

    def _sample_opponent(self, behavior: str) -> int:
        teams = (team for name, team in self._brains if name == behavior)
        opposes = any(team != self._learning_team for team in teams)
        return self._pools[behavior].sample(self._rng) if opposes else LATEST_SNAPSHOT

    def _send_lineup(self, connection: Connection) -> None:
        assert self._learning_team is not None
        worker = self._workers[connection]
        opponents = {}
        for name, facing in worker.facing.items():
            in_use = set(facing.values()) - {LATEST_SNAPSHOT}
            unsent = in_use - worker.sent.get(name, set())
            weights = {number: self._pools[name].snapshots[number] for number in unsent}
            opponents[name] = Opponents(dict(facing), weights)
            worker.sent[name] = in_use
        connection.send(LearnerMessage(lineup=Lineup(self._learning_team, opponents)))
