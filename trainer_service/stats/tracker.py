"""One behaviour's statistics: its summaries, and its figures of the moment."""

import logging
import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from trainer_service.core.episode_stats import episode_stats, mean_group_reward
from trainer_service.core.logs import Throttle
from trainer_service.core.protocol import Aggregation, Episode, PlayerStat
from trainer_service.core.run_stats import Summary
from trainer_service.stats.rate import Rate
from trainer_service.stats.writer import StatsWriter

log = logging.getLogger(__name__)

RECENT_EPISODES = 100
MAX_SCENE_TAGS = 1000
"""In one summary, for a scene that invents ever more. The trainer's own tags do not count."""


class RecentStats(NamedTuple):
    """The fields of `BehaviorStats` that a tracker knows."""

    episodes: int
    mean_reward: float | None
    episode_length: float | None
    losses: dict[str, float]
    steps_per_s: float
    mean_group_reward: float | None


class StatsTracker:
    """Gathers what happens to a behaviour, and writes a summary every so many steps."""

    def __init__(
        self,
        behavior: str,
        step: int,
        summary_freq: int,
        writers: Sequence[StatsWriter],
        elapsed_s: Callable[[], float],
    ) -> None:
        """Start with nothing gathered.

        Args:
            behavior: Its name.
            step: Where it starts.
            summary_freq: Summaries are written at multiples of this step.
            writers: Where they go.
            elapsed_s: The run's clock.
        """
        self._behavior, self._summary_freq = behavior, summary_freq
        self._writers, self._elapsed_s = writers, elapsed_s
        self._lock = threading.Lock()
        self._summarized_step = step
        self._aggregator, self._rate = Aggregator(), Rate(step)
        self._recent_episodes: deque[Episode] = deque(maxlen=RECENT_EPISODES)
        self._episodes = 0
        self._scene_tags, self._throttle = set[str](), Throttle()
        self._losses: dict[str, float] = {}

    def restore(self, count: int, recent: Sequence[Episode]) -> None:
        """Go on from a checkpoint.

        Args:
            count: From `episodes`.
            recent: The same.
        """
        self._episodes = count
        # Lessons have new serials after a resume, and these are of none of them.
        self._recent_episodes.extend(episode._replace(lesson=-1) for episode in recent)

    def episodes(self) -> tuple[int, list[Episode]]:
        """Return how many have finished, and the last of them."""
        with self._lock:
            return self._episodes, list(self._recent_episodes)

    def add_episodes(self, episodes: Sequence[Episode], *, summarized: bool) -> None:
        """Record finished episodes.

        Args:
            episodes: Their results.
            summarized: False once no more summaries will be written.
        """
        with self._lock:
            self._episodes += len(episodes)
            self._recent_episodes.extend(episodes)
            for episode in episodes if summarized else ():
                for stat in episode_stats(episode):
                    self._aggregator.add(*stat)

    def add_stats(self, stats: Iterable[PlayerStat]) -> None:
        """Record the trainer's own values for the next summary.

        Args:
            stats: Each under its own tag.
        """
        with self._lock:
            for stat in stats:
                self._aggregator.add(*stat)

    def add_scene_stats(self, stats: Iterable[PlayerStat]) -> None:
        """Record a scene's values for the next summary, and warn of the tags past the limit.

        Args:
            stats: From Unity's StatsRecorder.
        """
        left_out: dict[str, None] = {}
        with self._lock:
            for stat in stats:
                if stat.key in self._scene_tags or len(self._scene_tags) < MAX_SCENE_TAGS:
                    self._scene_tags.add(stat.key)
                    self._aggregator.add(*stat)
                else:
                    left_out[stat.key] = None
        if left_out and self._throttle.is_due():
            log.warning(
                "A summary of %s holds %d of the scene's stats. At least %d are left out, such as "
                "%s. Record fewer keys with StatsRecorder.",
                *(self._behavior, MAX_SCENE_TAGS, len(left_out)),
                ", ".join(map(repr, list(left_out)[:3])),
            )

    def note_losses(self, statistics: Mapping[str, float]) -> None:
        """Keep a finished update's losses as figures of the moment.

        Args:
            statistics: Its means, by tag.
        """
        self._losses = {tag: v for tag, v in statistics.items() if tag.startswith("Losses/")}

    def advance(self, step: int, lessons: Mapping[str, int]) -> None:
        """Move on to a step, writing a summary if one is due.

        Args:
            step: The behaviour's present step.
            lessons: The current lesson of each environment parameter.
        """
        summary_step = step - step % self._summary_freq
        with self._lock:
            self._rate.observe(step, self._elapsed_s())
            if summary_step <= self._summarized_step:
                return
            self._summarized_step = summary_step
            gathered, self._aggregator = self._aggregator, Aggregator()
            self._scene_tags.clear()
        scalars = gathered.scalars()
        scalars |= {f"Environment/Lesson Number/{key}": n for key, n in lessons.items()}
        summary = Summary(self._behavior, summary_step, self._elapsed_s(), scalars)
        for writer in self._writers:
            writer.write(summary, gathered.samples)

    def recent(self) -> RecentStats:
        """Return the figures of the moment."""
        with self._lock:
            episodes = self._recent_episodes
            return RecentStats(
                self._episodes,
                fmean(episode.reward for episode in episodes) if episodes else None,
                fmean(episode.decisions for episode in episodes) if episodes else None,
                self._losses,
                self._rate.per_second(self._elapsed_s()),
                mean_group_reward(episodes),
            )


_MAX_SAMPLES = 100_000  # for one histogram


class Aggregator:
    """Gathers values between two summaries. Only histograms keep more than a sum and a count."""

    def __init__(self) -> None:
        """Start empty."""
        self._totals: dict[str, tuple[float, int]] = {}  # a sum and its divisor
        self.samples: defaultdict[str, list[float]] = defaultdict(list)

    def add(self, tag: str, value: float, aggregation: Aggregation = Aggregation.AVERAGE) -> None:
        """Record a value.

        Args:
            tag: Its name in TensorBoard.
            value: Left out unless finite, since one NaN would blot out all the others.
            aggregation: How it combines with the tag's other values.
        """
        if not math.isfinite(value):
            return
        total, count = self._totals.get(tag, (0.0, 0))
        match aggregation:
            case Aggregation.MOST_RECENT:
                self._totals[tag] = value, 1
            case Aggregation.SUM:
                self._totals[tag] = total + value, 1
            case _:
                self._totals[tag] = total + value, count + 1
        if aggregation == Aggregation.HISTOGRAM and len(self.samples[tag]) < _MAX_SAMPLES:
            self.samples[tag].append(value)

    def scalars(self) -> dict[str, float]:
        """Return one value for each tag."""
        return {tag: total / count for tag, (total, count) in self._totals.items()}
