"""Putting a behaviour's episodes into the order in which they began.

The first episodes to end are the shortest, so their mean return is biased. A *cohort* is the
episodes that one player began between two deliveries. A cohort counts only once all of its episodes
have ended, and so have the episodes of all earlier cohorts.
"""

from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from trainer_service.core.protocol import Delivery, Episode

# A player is given up after this many deliveries without news of it, times the number of players.
_MAX_SILENT_DELIVERIES = 500


class Source(NamedTuple):
    """One player of one worker's stream."""

    stream: int
    player: int


class Cohort(NamedTuple):
    """Episodes that began together and have all ended, in the order in which they began.

    Attributes:
        first_step: The behaviour's step when the episodes began.
        middle_step: The mean of the behaviour's step over the episodes' decisions.
    """

    source: Source
    episodes: list[Episode]
    first_step: int
    middle_step: float


@dataclass(slots=True)
class _OpenCohort:
    """A cohort that has not been released. `episodes` holds the episodes that have ended."""

    source: Source
    first_number: int
    size: int
    first_step: int
    episodes: list[Episode] = field(default_factory=list)
    step_sum: float = 0.0  # of the behaviour's step, over the episodes' decisions
    is_dropped: bool = False

    @property
    def running(self) -> int:
        return self.size - len(self.episodes)

    def closed(self) -> Cohort:
        episodes = sorted(self.episodes, key=attrgetter("number"))
        decisions = max(1, sum(episode.decisions for episode in episodes))
        return Cohort(self.source, episodes, self.first_step, self.step_sum / decisions)


@dataclass(slots=True)
class _Player:
    cohorts: list[_OpenCohort] = field(default_factory=list)  # from the first incomplete one on
    begun: int = 0
    cut: int = 0
    last_delivery: int = 0


class CohortQueue:
    """Takes one behaviour's deliveries from all workers, and releases whole cohorts in order.

    Attributes:
        agents: The most episodes that have run at once.
    """

    def __init__(self, step: int) -> None:
        self.agents = 0
        self._queue: deque[_OpenCohort] = deque()
        self._players: dict[Source, _Player] = {}
        self._step = step
        self._running = 0
        self._deliveries = 0

    @property
    def first_step(self) -> int:
        """The step at which the oldest unreleased episode began."""
        return self._queue[0].first_step if self._queue else self._step

    def add(self, stream: int, delivery: Delivery, step: int) -> list[Cohort]:
        """Record a delivery that brings the behaviour to `step`. Return the finished cohorts."""
        self._deliveries += 1
        for number, (begun, cut) in delivery.episode_counts.items():
            self._begin(Source(stream, number), begun, cut)
        self._step = step
        for episode in delivery.episodes:
            self._end(stream, episode)
        self.agents = max(self.agents, self._running)
        return self._release()

    def remove_stream(self, stream: int) -> None:
        """Give up the episodes of a worker that has left."""
        for source in [each for each in self._players if each.stream == stream]:
            self._drop_unfinished(self._players.pop(source))

    def _begin(self, source: Source, begun: int, cut: int) -> None:
        player = self._players.setdefault(source, _Player())
        player.last_delivery = self._deliveries
        if cut > player.cut:
            self._drop_unfinished(player)
        first_number = max(player.begun, cut)
        if begun > first_number:
            cohort = _OpenCohort(source, first_number, begun - first_number, self._step)
            player.cohorts.append(cohort)
            self._queue.append(cohort)
            self._running += cohort.size
        player.begun = max(player.begun, begun)
        player.cut = cut

    def _end(self, stream: int, episode: Episode) -> None:
        player = self._players.get(Source(stream, episode.player))
        if player is None or episode.number is None:
            return
        position = bisect_right(player.cohorts, episode.number, key=attrgetter("first_number"))
        if position == 0 or not player.cohorts[position - 1].running:
            return  # Its cohort has been dropped.
        cohort = player.cohorts[position - 1]
        cohort.episodes.append(episode)
        cohort.step_sum += episode.decisions * (cohort.first_step + self._step) / 2
        self._running -= 1
        while player.cohorts and not player.cohorts[0].running:
            del player.cohorts[0]

    def _drop_unfinished(self, player: _Player) -> None:
        """Drop a player's first incomplete cohort and all of its later cohorts.

        A later cohort that is already complete has unusually short episodes, so it is biased too.
        """
        for cohort in player.cohorts:
            cohort.is_dropped = True
            self._running -= cohort.running
        player.cohorts.clear()

    def _release(self) -> list[Cohort]:
        released = []
        while self._queue:
            cohort = self._queue[0]
            if cohort.running and not cohort.is_dropped:
                player = self._players[cohort.source]
                silence = self._deliveries - player.last_delivery
                if silence <= _MAX_SILENT_DELIVERIES * len(self._players):
                    break
                # The player is frozen, or its agents have left the scene.
                self._drop_unfinished(player)
            self._queue.popleft()
            if not cohort.is_dropped:
                released.append(cohort.closed())
        return released
