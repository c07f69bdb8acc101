"""Where the time goes: in each worker, in the learner, and in the run as a whole."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from statistics import fmean

from trainer_service.core.protocol import Hello, PlayerPulse, Pulse
from trainer_service.core.run_stats import PlayerStats, TimeUse, WorkerStats, WorkerTime
from trainer_service.stats.rate import Rate

_NOTICEABLE = 0.15  # the share of the workers' busy time from which their waiting is the limit
_SATURATED = 0.7  # the learner's share in updates from which it is what they wait for


class WorkerMeter:
    """Turns one worker's pulses into rates. Only `take` changes it, so any thread may read."""

    def __init__(self, hello: Hello, restarts: int, clock: Callable[[], float]) -> None:
        """Start with players that have not connected.

        Args:
            hello: The worker's.
            restarts: How often it has joined before.
            clock: In seconds.
        """
        self._hello, self._restarts, self._clock, self._joined_s = hello, restarts, clock, clock()
        self._seconds = Rate(), Rate(), Rate()
        self._steps = {number: Rate() for number in hello.players}
        self.time, self._players = WorkerTime(), list[PlayerStats]()
        self.take(Pulse(players=tuple(map(PlayerPulse, hello.players))))
        if hello.run_id:  # It has rejoined, so its counts do not start from 0.
            self._seconds, self._steps = (Rate(), Rate(), Rate()), {n: Rate() for n in self._steps}

    def take(self, pulse: Pulse) -> None:
        """Bring the rates up to date.

        Args:
            pulse: The worker's newest.
        """
        now_s = self._clock()

        def per_second(rate: Rate, count: float) -> float:
            rate.observe(count, now_s)
            return rate.per_second(now_s)

        seconds = pulse.environment_s, pulse.inference_s, pulse.waiting_s
        self.time = WorkerTime(*(min(1.0, s) for s in map(per_second, self._seconds, seconds)))
        self._players = [
            PlayerStats(**each._asdict(), steps_per_s=per_second(rate, each.steps))
            for each in pulse.players
            if (rate := self._steps.get(each.number))
        ]

    def describe(self) -> WorkerStats:
        """Say how the worker was doing at its last pulse."""
        return WorkerStats(
            name=self._hello.name,
            host=self._hello.host,
            connected_s=self._clock() - self._joined_s,
            restarts=self._restarts,
            steps_per_s=sum(player.steps_per_s for player in self._players),
            time=self.time,
            players=self._players,
        )


class BusyMeter:
    """Times something that starts and stops, such as a behaviour's updates.

    Attributes:
        total_s: The time of those that have ended.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        """Start idle.

        Args:
            clock: In seconds.
        """
        self.total_s = 0.0
        self._clock, self._lock, self._rate = clock, threading.Lock(), Rate()
        self._began_s: float | None = None
        self.share()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Count the time inside."""
        self.share()
        self._began_s = began_s = self._clock()
        try:
            yield
        finally:
            with self._lock:
                self.total_s, self._began_s = self.total_s + self._clock() - began_s, None

    def share(self) -> float:
        """Return how much of the last 30 seconds was busy."""
        with self._lock:
            began_s, now_s = self._began_s, self._clock()
            self._rate.observe(self.total_s + (0 if began_s is None else now_s - began_s), now_s)
            return min(1.0, self._rate.per_second(now_s))


def find_bottleneck(workers: Sequence[WorkerTime], updating: float, *, lockstep: bool) -> TimeUse:
    """Say what limits a run.

    Args:
        workers: Each one's shares.
        updating: The learner's share in updates.
        lockstep: Whether workers and learner take turns, instead of working at once.
    """
    mean = WorkerTime(*map(fmean, zip(*map(astuple, workers), strict=True)))
    busy = mean.environment + mean.inference + mean.waiting
    causes = {"environment": mean.environment, "inference": mean.inference}
    if lockstep:
        causes |= {"updating": updating, "network": mean.waiting - updating}
    elif mean.waiting >= _NOTICEABLE * busy:
        # A learner that has time to spare holds no worker back, so then they wait for the link.
        causes = {"updating" if updating >= _SATURATED * busy else "network": mean.waiting}
    return TimeUse(mean, updating, max(causes, key=causes.__getitem__) if busy else "")
