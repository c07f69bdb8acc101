"""Opponents across a run: which team learns, and whom each player faces."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from trainer_service.core.errors import ProtocolError
from trainer_service.core.fragment import RowKind
from trainer_service.core.output.logs import Throttle
from trainer_service.core.protocol import (
    LATEST_SNAPSHOT,
    Aggregation,
    Brain,
    Contestant,
    Delivery,
    Game,
    LearnerMessage,
    Lineup,
    Opponents,
    PlayerStat,
)
from trainer_service.core.stats.episode_stats import ELO, LEAD, WIN_RATE
from trainer_service.core.stats.run_stats import SelfPlayStats, WinRate
from trainer_service.learner.ingest.connection import Connection
from trainer_service.learner.self_play.opponent_pool import OpponentPool
from trainer_service.learner.self_play.results import Results
from trainer_service.learner.self_play.win_rates import WinRates

log = logging.getLogger(__name__)

MAX_TEAMS = 1024
_LONE_TEAM = "Self-play has only one team. Set the Team Id of its opponents in Unity."
_UNPLAYED_VERSUS = (
    "The model of versus never plays, since its behavior has only one team. Set the Team Id of its "
    "opponents in Unity, or have the model play all of its behavior's agents with frozen_model."
)


@dataclass
class _WorkerOpponents:
    """The opponents of one worker's players. Each mapping is keyed by behaviour first."""

    facing: dict[str, dict[int, int]] = field(default_factory=dict)  # snapshot number, by player
    played: defaultdict[str, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    sent: dict[str, set[int]] = field(default_factory=dict)  # snapshots that the worker has


class League:
    """Knows every behaviour's teams. A behaviour without a pool always learns.

    Attributes:
        pools: By behaviour. One for self-play must have a snapshot by the time it is added.
        win_rates: By behaviour.
        learning_team: The team that never has an opponent's policy.
    """

    def __init__(self, seed: int, learning_team: int | None) -> None:
        """Without a learning team from a checkpoint, the first team to appear begins."""
        self._rng = np.random.default_rng(seed)
        self.learning_team = learning_team
        self.pools: dict[str, OpponentPool] = {}
        self.results = Results(self.pools)
        self.win_rates: defaultdict[str, WinRates] = defaultdict(lambda: WinRates({}))
        self._brains: list[Brain] = []  # in the order in which they were first seen
        self._finished: set[str] = set()
        self._workers: dict[Connection, _WorkerOpponents] = {}
        self._opponent_steps_in_a_row = 0  # since the learning team's last step
        self._lone_team_warning = Throttle()

    def self_play_pool(self, behavior: str) -> OpponentPool | None:
        pool = self.pools.get(behavior)
        return pool if pool and pool.kind == "self_play" else None

    def rivals(self, behavior: str) -> list[str]:
        """List the behaviours with a pool that a behaviour plays against, perhaps with itself."""
        own = {team for name, team in self._brains if name == behavior}
        names = (name for name, team in self._brains if name in self.pools and own - {team})
        return list(dict.fromkeys(names))

    def add_teams(self, connection: Connection, brains: Iterable[Brain]) -> None:
        """Register the teams that a worker has announced, and send it a lineup."""
        worker = self._workers.setdefault(connection, _WorkerOpponents())
        has_new_team = False
        for brain in brains:
            if brain not in self._brains:
                self._add_team(brain)
                if brain.behavior in self.pools:
                    has_new_team = True
            if brain.behavior in self.pools:
                worker.facing.setdefault(brain.behavior, {})
        recipients = list(self._workers) if has_new_team else [connection]
        for recipient in recipients:
            self._assign_opponents(recipient)

    def remove_worker(self, connection: Connection) -> None:
        self._workers.pop(connection, None)

    def record(
        self, connection: Connection, delivery: Delivery, step: int, weights: bytes | None
    ) -> list[PlayerStat]:
        """Rate a delivery's games, then add a snapshot, swap opponents or change team if due.

        Args:
            step: The behaviour's step after the delivery.
            weights: The behaviour's policy, or None if it has finished training.

        Returns:
            The behaviour's ratings and win rates after the games.
        """
        name = delivery.behavior
        stats = [] if weights is None else list(self._record_games(name, delivery.games))
        pool = self.pools.get(name)
        if pool is None:
            return stats
        if weights is None:
            self._finished.add(name)
        else:
            pool.add_snapshot_if_due(step, weights)
            pool.turn_steps += delivery.decisions
        self._opponent_steps_in_a_row += sum(delivery.opponent_decisions.values())
        if delivery.decisions:
            self._opponent_steps_in_a_row = 0
        if self._is_turn_over(name):
            self._change_team()
            if not self._all_teams_learn:
                return stats
        if connection in self._workers:
            self._swap_if_due(connection, name, self._opposing_steps(delivery))
        return stats

    def describe(self, behavior: str, step: int) -> SelfPlayStats | None:
        if (pool := self.self_play_pool(behavior)) is None:
            return None
        return SelfPlayStats(
            teams=sorted(team for name, team in self._brains if name == behavior),
            opponent_ratings=[pool.ratings[number] for number in pool.snapshots],
            learning_team=self.learning_team,
            all_teams_learn=self._all_teams_learn,
            opponent_steps=list(pool.steps.values()),
            matchups=self.results.matchups(behavior, self.rivals(behavior), step),
        )

    def describe_win_rates(self, behavior: str) -> list[WinRate]:
        """Leave out the models that the run had before a resume, and has no longer."""
        rates = self.win_rates[behavior]
        models = (each for pool in self.pools.values() for each in pool.outside.items())
        return [rates.against(number, model.name) for number, model in models if number in rates]

    @property
    def _all_teams_learn(self) -> bool:
        return all(pool.settings.all_teams_learn for pool in self._pools_with_turns.values())

    @property
    def _pools_with_turns(self) -> dict[str, OpponentPool]:
        return {name: pool for name, pool in self.pools.items() if pool.kind != "frozen"}

    def _add_team(self, brain: Brain) -> None:
        if len(self._brains) >= MAX_TEAMS:
            raise ProtocolError(f"A run may have up to {MAX_TEAMS:,} teams.")
        self._brains.append(brain)
        if brain.behavior not in self.pools:
            if sum(known.behavior == brain.behavior for known in self._brains) == 2:
                log.warning(
                    "%r has several teams. Without self-play they share one policy.", brain.behavior
                )
        elif self.learning_team is None and brain.behavior in self._pools_with_turns:
            self.learning_team = brain.team

    def _record_games(self, behavior: str, games: Iterable[Game]) -> Iterator[PlayerStat]:
        rates = self.win_rates[behavior]
        played_models = {}
        for game in games:
            for name, number in game.opponents:
                if name in self.pools and (model := self.pools[name].outside.get(number)):
                    rates.add(number, game)
                    played_models[number] = model.name
                    yield PlayerStat(LEAD + model.name, game.margin / 2)
            rating = self.results.record(behavior, game) if self.self_play_pool(behavior) else None
            if rating is not None:
                yield PlayerStat(ELO, rating)
        for number, name in played_models.items():
            share = rates.against(number, name).share
            yield PlayerStat(WIN_RATE + name, share, Aggregation.MOST_RECENT)

    def _teams_to_train(self) -> list[int]:
        training = self._pools_with_turns.keys() - self._finished
        return list(dict.fromkeys(team for name, team in self._brains if name in training))

    def _is_turn_over(self, behavior: str) -> bool:
        pools = self._pools_with_turns
        learners = {name for name, team in self._brains if team == self.learning_team}
        learners &= pools.keys()
        if learners and learners <= self._finished:
            return bool(self._teams_to_train())
        # The learning team takes no steps if it has left the scene, perhaps before a resume.
        longest_turn = max(each.settings.team_change_steps for each in pools.values())
        if self._opponent_steps_in_a_row >= longest_turn:
            return True
        pool = pools[behavior]
        is_learning = behavior in learners or self._all_teams_learn
        return is_learning and pool.turn_steps >= pool.settings.team_change_steps

    def _change_team(self) -> None:
        teams = self._teams_to_train()
        before = self.learning_team
        self._opponent_steps_in_a_row = 0
        for pool in self.pools.values():
            pool.turn_steps = 0
        all_teams = {team for name, team in self._brains if name in self.pools}
        if len(all_teams) == 1 and teams == [before] and self._lone_team_warning.is_due():
            is_versus = any(pool.kind == "versus" for pool in self.pools.values())
            log.warning(_UNPLAYED_VERSUS if is_versus else _LONE_TEAM)
        if before in teams:
            self.learning_team = teams[(teams.index(before) + 1) % len(teams)]
        elif teams:
            self.learning_team = teams[0]
        if self.learning_team == before:
            return
        log.debug("Team %d learns from now on.", self.learning_team)
        for connection in self._workers:
            if self._all_teams_learn:  # Turns are short, and new opponents would have to be sent.
                self._send_lineup(connection)
            else:
                self._assign_opponents(connection)

    def _opposing_steps(self, delivery: Delivery) -> Counter[int]:
        """Count, by player, the decisions of the teams whose turn it is not."""
        steps = Counter(delivery.opponent_decisions)
        rows = delivery.fragment
        if rows is not None and self._all_teams_learn:
            is_opposing = (rows.kind == RowKind.DECISION) & (rows.team != self.learning_team)
            steps.update(rows.player[is_opposing].tolist())
        return steps

    def _swap_if_due(self, connection: Connection, name: str, played: Counter[int]) -> None:
        worker = self._workers[connection]
        pool = self.pools[name]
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
            # An episode may never end, so those that begin a stream had better learn.
            is_first = self._all_teams_learn and name not in worker.sent
            begins_with_latest = is_first and self.pools[name].kind == "self_play"
            worker.facing[name] = {
                player: LATEST_SNAPSHOT if begins_with_latest else self._sample_opponent(name)
                for player in connection.hello.players
            }
        worker.played.clear()
        self._send_lineup(connection)

    def _sample_opponent(self, behavior: str) -> int:
        pool = self.pools[behavior]
        teams = (team for name, team in self._brains if name == behavior)
        may_oppose = self._all_teams_learn or any(team != self.learning_team for team in teams)
        if pool.kind == "self_play" and not may_oppose:
            return LATEST_SNAPSHOT
        learners = list(map(Contestant, filter(self.self_play_pool, self.rivals(behavior))))

        def win_share(number: int) -> float:
            shares = (self.results.share(Contestant(behavior, number), each) for each in learners)
            return max((share.mean for share in shares), default=0.0)

        return pool.sample(self._rng, win_share)

    def _send_lineup(self, connection: Connection) -> None:
        worker = self._workers[connection]
        opponents = {}
        for name, facing in worker.facing.items():
            pool = self.pools[name]
            in_use = {number for number in facing.values() if number > LATEST_SNAPSHOT}
            unsent = in_use - worker.sent.get(name, set())
            opponents[name] = Opponents(
                by_player=dict(facing),
                weights={number: pool.snapshots[number] for number in unsent},
                models={} if name in worker.sent else pool.outside,
                is_frozen=pool.kind == "frozen",
            )
            worker.sent[name] = in_use
        if opponents:
            lineup = Lineup(self.learning_team or 0, opponents, self._all_teams_learn)
            connection.send(LearnerMessage(lineup=lineup))
