"""Rates and time shares over the last 30 seconds, and the bottleneck that they point to."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from statistics import fmean

from trainer_service.core.protocol import Episode, Hello, PlayerPulse, Pulse
from trainer_service.core.scoring.score import RECENT_EPISODES, mean_return
from trainer_service.core.stats.run_stats import PlayerStats, TimeUse, WorkerStats, WorkerTime

_WINDOW_S = 30.0
_SAMPLE_EVERY_S = 0.25
SILENT_PLAYER_S = 5.0  # A scene may take a few seconds to load.
_SILENT_WORKER_S = 10.0  # A worker sends a pulse every second.
_NOTICEABLE_WAITING = 0.15  # of the workers' busy time; from here on, waiting is the bottleneck
_SATURATED_LEARNER = 0.7  # the learner's share in updates; from here on, workers wait for updates


class RateMeter:
    """The recent growth of a count per second. It falls to 0 when the count stands still."""

    def __init__(self, count: float = 0) -> None:
        self._samples: deque[tuple[float, float]] = deque()
        self._count = count

    def observe(self, count: float, now_s: float) -> float:
        """Record the count, and return its rate."""
        self._count = count
        if not self._samples or now_s - self._samples[-1][0] >= _SAMPLE_EVERY_S:
            self._samples.append((now_s, count))
        while now_s - self._samples[0][0] > _WINDOW_S:
            self._samples.popleft()
        then_s, count_then = self._samples[0]
        return (count - count_then) / max(now_s - then_s, _SAMPLE_EVERY_S)

    def per_second(self, now_s: float) -> float:
        return self.observe(self._count, now_s)


class WorkerMeter:
    """Turns the running totals in one worker's pulses into rates, and averages its returns."""

    def __init__(self, hello: Hello, restarts: int, clock: Callable[[], float]) -> None:
        self._hello = hello
        self._restarts = restarts
        self._clock = clock
        self._joined_s = clock()
        self._episodes: dict[str, deque[Episode]] = {}  # the most recent, by behaviour
        self.lag: int | None = None
        self.last_error = ""
        self._reset_rates()
        self.time = WorkerTime()
        self._players: list[PlayerStats] = []
        self.record(Pulse(players=tuple(map(PlayerPulse, hello.players))))
        if hello.run_id:  # The worker has rejoined, so its totals do not start from 0.
            self._reset_rates()

    def record(self, pulse: Pulse) -> None:
        now_s = self._clock()
        self._pulsed_s = now_s
        totals_s = pulse.environment_s, pulse.inference_s, pulse.waiting_s
        shares = [
            min(1.0, rate.observe(total_s, now_s))
            for rate, total_s in zip(self._seconds, totals_s, strict=True)
        ]
        self.time = WorkerTime(*shares)
        self._players = []
        for player in pulse.players:
            if rate := self._steps.get(player.number):
                steps_per_s = rate.observe(player.steps, now_s)
                self._players.append(PlayerStats(**player._asdict(), steps_per_s=steps_per_s))
        self.has_player = any(
            player.connected and player.silent_s < SILENT_PLAYER_S for player in self._players
        )

    @property
    def is_silent(self) -> bool:
        return self._clock() - self._pulsed_s >= _SILENT_WORKER_S

    def describe_silence(self) -> str:
        """Say whether the worker or any of its players seems to be frozen, or return nothing."""
        if self.is_silent:
            return f"The worker has sent nothing for {self._clock() - self._pulsed_s:.0f} s."
        return " ".join(
            f"Player {player.number} has sent nothing for {player.silent_s:.0f} s."
            for player in self._players
            if player.silent_s >= SILENT_PLAYER_S
        )

    def record_episodes(self, behavior: str, episodes: Sequence[Episode]) -> None:
        self._episodes.setdefault(behavior, deque(maxlen=RECENT_EPISODES)).extend(episodes)

    def describe(self) -> WorkerStats:
        return WorkerStats(
            name=self._hello.name,
            host=self._hello.host,
            connected_s=self._clock() - self._joined_s,
            restarts=self._restarts,
            steps_per_s=sum(player.steps_per_s for player in self._players),
            time=self.time,
            players=self._players,
            build=self._hello.build,
            lag=self.lag,
            last_error=self.last_error,
            mean_rewards={name: mean_return(each) for name, each in self._episodes.items() if each},
        )

    def _reset_rates(self) -> None:
        self._seconds = RateMeter(), RateMeter(), RateMeter()
        self._steps = {number: RateMeter() for number in self._hello.players}


class BusyMeter:
    """Times a behaviour's updates. `total_s` counts only the updates that have ended."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.total_s = 0.0
        self._clock = clock
        self._rate = RateMeter()
        self._began_s: float | None = None
        self.share()

    @contextmanager
    def busy(self) -> Iterator[None]:
        self.share()
        began_s = self._clock()
        self._began_s = began_s
        try:
            yield
        finally:
            self.total_s += self._clock() - began_s
            self._began_s = None

    def share(self) -> float:
        """Return the busy fraction of the window, the running update included."""
        began_s = self._began_s
        now_s = self._clock()
        running_s = 0 if began_s is None else now_s - began_s
        return min(1.0, self._rate.observe(self.total_s + running_s, now_s))


def find_bottleneck(workers: Sequence[WorkerTime], updating: float, *, lockstep: bool) -> TimeUse:
    """Name what limits a run, from the workers' time shares and the learner's share in updates."""
    by_activity = zip(*map(astuple, workers), strict=True)
    mean = WorkerTime(*map(fmean, by_activity))
    busy = mean.environment + mean.inference + mean.waiting
    if not busy:
        return TimeUse(mean, updating, "")
    shares = {"environment": mean.environment, "inference": mean.inference}
    if lockstep:  # The workers and the learner take turns, so their shares add up.
        shares |= {"updating": updating, "network": mean.waiting - updating}
    elif mean.waiting >= _NOTICEABLE_WAITING * busy:
        # A learner with time to spare holds no worker back, so the workers wait for the network.
        is_saturated = updating >= _SATURATED_LEARNER * busy
        return TimeUse(mean, updating, "updating" if is_saturated else "network")
    return TimeUse(mean, updating, max(shares, key=lambda activity: shares[activity]))
