"""A behaviour's last hundred episodes, taken evenly from its players."""

import heapq
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from typing import NamedTuple

from trainer_service.core.protocol import Episode

RECENT_EPISODES = 100
_HORIZON_S = 5.0  # A worker with no episode for so long has left, is paused, or has long episodes.


class Source(NamedTuple):
    """The worker that has played some episodes."""

    worker: str = ""
    players: int = 1


class _Entry(NamedTuple):
    serial: int
    time_s: float
    episode: Episode


class RecentEpisodes:
    """Workers send episodes in batches, so the last hundred to arrive may all be one worker's.

    Among the episodes of the last few seconds, each player therefore gets an equal share. Older
    episodes only fill the hundred up, newest first.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._serials = clock, count()
        self._by_arrival = deque[_Entry](maxlen=RECENT_EPISODES)
        self._by_source: dict[Source, deque[_Entry]] = {}
        self._sample: list[Episode] | None = None

    def add(self, episodes: Iterable[Episode], source: Source | None) -> None:
        """Record episodes. Those without a source, from before a resume, only ever fill up."""
        now_s = self._clock()
        if entries := [_Entry(next(self._serials), now_s, each) for each in episodes]:
            self._by_arrival.extend(entries)
            if source is not None:
                self._by_source.setdefault(source, deque(maxlen=RECENT_EPISODES)).extend(entries)
            self._sample = None

    def sample(self) -> list[Episode]:
        """Return up to a hundred episodes, oldest first."""
        if self._sample is None:
            self._sample = [entry.episode for entry in sorted(self._choose())]
        return self._sample

    def _choose(self) -> Iterable[_Entry]:
        if len(self._by_source) <= 1:
            return self._by_arrival
        since_s = self._by_arrival[-1].time_s - _HORIZON_S
        self._by_source = {s: e for s, e in self._by_source.items() if e[-1].time_s >= since_s}

        def in_turns(source: Source) -> Iterator[tuple[float, int, _Entry]]:
            for age, entry in enumerate(reversed(self._by_source[source])):
                if entry.time_s >= since_s:
                    yield (age + 0.5) / max(1, source.players), -entry.serial, entry

        turns = islice(heapq.merge(*map(in_turns, self._by_source)), RECENT_EPISODES)
        chosen = dict.fromkeys([*(entry for *_, entry in turns), *reversed(self._by_arrival)])
        return islice(chosen, RECENT_EPISODES)
