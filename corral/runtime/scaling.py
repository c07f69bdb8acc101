"""`--num-envs auto`: doubling the players for as long as that speeds the run up."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from trainer_service.core.errors import CorralError
from trainer_service.core.stats.run_stats import RunStats, WorkerStats
from workers.plan import worker_name
from workers.pool.pool import Pool

log = logging.getLogger(__name__)

_MAX_PLAYERS = 1024
_LEAST_GAIN = 1.15  # A doubling must gain this factor, since a measured rate is uncertain.
_MEASURE_S = 3.0
_LIMITS = {
    "updating": "the learner's updates",
    "network": "the link to the learner",
    "inference": "the workers' inference",
    "environment": "the cores that the players share",
}


class _Count(NamedTuple):
    time_s: float
    decisions: int


class RateProbe:
    """Measures a run's steps per second between two reports, since steps arrive in bursts."""

    def __init__(self) -> None:
        self._decisions: int | None = None
        self._first: _Count | None = None

    def measure(self, decisions: int, now_s: float) -> float | None:
        """Take in the run's total, and return the rate once enough time has passed."""
        has_grown = self._decisions is not None and decisions > self._decisions
        self._decisions = decisions
        if not has_grown:
            return None
        if self._first is None:
            self._first = _Count(now_s, decisions)
        first = self._first
        if now_s - first.time_s < _MEASURE_S:
            return None
        return (decisions - first.decisions) / (now_s - first.time_s)


class PlayerScaler:
    """Adds pools of players beside a run's first player, and removes those that did not help."""

    def __init__(
        self,
        start_pools: Callable[[range], list[Pool]],
        players_that_fit: Callable[[int], float],
        timeout_s: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Begin by measuring the first player.

        Args:
            start_pools: Starts the players with these numbers.
            players_that_fit: Given how many players run, how many more the memory would hold.
            timeout_s: How long new players may take before their first step.
        """
        self._start_pools = start_pools
        self._players_that_fit = players_that_fit
        self._timeout_s = timeout_s
        self._clock = clock
        self._deadline_s = math.inf
        self._kept: list[Pool] = []
        self._on_trial: list[Pool] = []
        self._players = 1
        self._kept_players = 0
        self._kept_rate = 0.0
        self._probe: RateProbe | None = RateProbe()
        self._dismissed_players = range(0)

    def has_dismissed(self, worker: str) -> bool:
        """Whether a worker was closed because its players gained nothing, which is no failure."""
        return worker in map(worker_name, self._dismissed_players)

    def check(self, stats: RunStats, list_workers: Callable[[], Sequence[WorkerStats]]) -> None:
        """Supervise the pools, and go on with the search. Call this several times a second."""
        self._drop_failed_pools()
        if self._probe is None:
            return
        now_s = self._clock()
        players = (player for worker in list_workers() for player in worker.players)
        stepping = {player.number for player in players if player.steps}
        running = len(stepping & set(range(self._players)))
        is_starting = running < self._players and now_s < self._deadline_s
        if is_starting or stats.state not in ("training", "inference"):
            self._probe = RateProbe()
            return
        decisions = sum(behavior.ledger.decisions for behavior in stats.behaviors.values())
        rate = self._probe.measure(decisions, now_s)
        if rate is not None:
            limit = _LIMITS.get(stats.time.limit, _LIMITS["environment"])
            self._decide(running, rate, limit)

    def close(self) -> None:
        for pool in (*self._kept, *self._on_trial):
            pool.close()

    def _decide(self, running: int, rate: float, limit: str) -> None:
        if running < self._players:
            limit = f"the room for players: {self._players - running} more have not started"
        if rate < _LEAST_GAIN * self._kept_rate:
            self._finish(f"{limit}. {running} players gave {rate:,.0f} steps/s")
            return
        self._kept += self._on_trial
        self._on_trial = []
        self._kept_players = running
        self._kept_rate = rate
        if running < self._players:
            self._finish(limit)
        elif running >= _MAX_PLAYERS:
            self._finish("this flag, which goes no higher")
        else:
            self._try_more_players(running, rate)

    def _try_more_players(self, running: int, rate: float) -> None:
        added = int(min(running, self._players_that_fit(running)))
        if added < running / 2:
            self._finish("this machine's memory")
            return
        self._players += added
        log.info("%d player(s) give %s steps/s. Trying %d.", running, f"{rate:,.0f}", self._players)
        self._probe = RateProbe()
        self._deadline_s = self._clock() + self._timeout_s
        self._on_trial = self._start_pools(range(running, self._players))

    def _finish(self, limit: str) -> None:
        self._probe = None
        if self._on_trial:
            self._dismissed_players = range(self._kept_players, self._players)
        while self._on_trial:
            self._on_trial.pop().close()
        log.info(
            "--num-envs auto has chosen %d player(s), at %s steps/s. The limit is %s.",
            self._kept_players,
            f"{self._kept_rate:,.0f}",
            limit,
        )

    def _drop_failed_pools(self) -> None:
        """Close the added pools that have failed. The run needs only its first player."""
        for pools in (self._kept, self._on_trial):
            for pool in list(pools):
                try:
                    pool.check()
                except CorralError as error:
                    log.warning("The run goes on without some added players: %s", error)
                    pools.remove(pool)
                    pool.close()
                    self._deadline_s = -math.inf
