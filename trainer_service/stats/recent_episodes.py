"""The episodes of a behaviour's current score, taken evenly from its players."""

import heapq
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import count, islice
from typing import NamedTuple

from trainer_service.core.protocol import Episode
from trainer_service.core.scoring.score import MAX_RECENT_EPISODES, RECENT_EPISODES

_HORIZON_S = 5.0  # A player with no episode for so long has left, is paused, or has long episodes.
_MIN_GROUPS = 10


class _Entry(NamedTuple):
    serial: int
    time_s: float
    episode: Episode


class RecentEpisodes:
    """Workers send episodes in batches, so the last hundred to arrive may all be one player's.

    Among the episodes of the last few seconds, each player therefore gets an equal share. Older
    episodes only fill the sample up, newest first.

    Attributes:
        size: The episodes in a full sample: 100, or one for each agent if that is more.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.size = RECENT_EPISODES
        self._clock = clock
        self._serials = count()
        self._by_arrival: deque[_Entry] = deque(maxlen=MAX_RECENT_EPISODES)
        # When a group's members respawn, only few of their episodes carry the group's return.
        self._of_groups: deque[_Entry] = deque(maxlen=_MIN_GROUPS)
        self._by_source: dict[Hashable, deque[_Entry]] = {}
        self._sample: list[Episode] | None = None

    def add(self, episodes: Iterable[Episode], source: Hashable | None, agents: int = 0) -> None:
        """Record a player's cohort. Episodes from before a resume have no source."""
        self.size = min(max(RECENT_EPISODES, agents), MAX_RECENT_EPISODES)
        now_s = self._clock()
        entries = [_Entry(next(self._serials), now_s, episode) for episode in episodes]
        if not entries:
            return
        self._by_arrival.extend(entries)
        self._of_groups.extend(each for each in entries if each.episode.group_reward is not None)
        if source is not None:
            own = self._by_source.setdefault(source, deque())
            own.extend(entries)
            while len(own) > self.size:
                own.popleft()
        self._sample = None

    def sample(self) -> list[Episode]:
        """Return up to `size` episodes and the last few groups' episodes, oldest first."""
        if self._sample is None:
            entries = {*self._choose(), *self._of_groups}
            self._sample = [entry.episode for entry in sorted(entries)]
        return self._sample

    def _choose(self) -> Iterable[_Entry]:
        newest = list(islice(reversed(self._by_arrival), self.size))
        if len(self._by_source) <= 1:
            return newest
        since_s = newest[0].time_s - _HORIZON_S
        self._by_source = {
            source: entries
            for source, entries in self._by_source.items()
            if entries[-1].time_s >= since_s
        }

        def in_turns(entries: deque[_Entry]) -> Iterator[tuple[int, int, _Entry]]:
            """Sort every player's newest episode first, then their second newest, and so on."""
            for age, entry in enumerate(reversed(entries)):
                if entry.time_s >= since_s:
                    yield age, -entry.serial, entry

        turns = heapq.merge(*map(in_turns, self._by_source.values()))
        evenly_taken = [entry for *_, entry in islice(turns, self.size)]
        without_repeats = dict.fromkeys([*evenly_taken, *newest])
        return islice(without_repeats, self.size)
