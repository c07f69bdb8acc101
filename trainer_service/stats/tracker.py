"""One behaviour's statistics: its periodic summaries, and its current figures."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from trainer_service.core.output.logs import Throttle
from trainer_service.core.protocol import Aggregation, Episode, PlayerStat
from trainer_service.core.scoring.cohorts import Cohort
from trainer_service.core.scoring.score import mean_group_reward
from trainer_service.core.stats.episode_stats import LESSON_NUMBER, episode_stats
from trainer_service.core.stats.run_stats import Summary
from trainer_service.stats.recent_episodes import RecentEpisodes
from trainer_service.stats.time_use import RateMeter

log = logging.getLogger(__name__)

_MAX_SCENE_TAGS = 1000  # in one summary; the trainer's own tags do not count
_MAX_HISTOGRAM_SAMPLES = 100_000


class RecentStats(NamedTuple):
    """The fields of `BehaviorStats` that a tracker knows."""

    episodes: int
    mean_reward: float | None
    episode_length: float | None
    losses: dict[str, float]
    steps_per_s: float
    mean_group_reward: float | None
    reward_std: float | None


class StatsTracker:
    """Gathers a behaviour's statistics, and makes a summary at each multiple of `summary_freq`."""

    def __init__(
        self, behavior: str, step: int, summary_freq: int, elapsed_s: Callable[[], float]
    ) -> None:
        self._behavior = behavior
        self._summary_freq = summary_freq
        self._elapsed_s = elapsed_s
        self._summarized_step = step
        self.episode_count = 0
        self._aggregator = Aggregator()
        self._rate = RateMeter(step)
        self._recent = RecentEpisodes()
        self._scene_tags: set[str] = set()
        self._throttle = Throttle()
        self._losses: dict[str, float] = {}

    @property
    def recent_episodes(self) -> Sequence[Episode]:
        return self._recent.sample()

    @property
    def has_full_sample(self) -> bool:
        return len(self.recent_episodes) >= self._recent.size

    def restore(self, episode_count: int, recent: Sequence[Episode]) -> None:
        self.episode_count = episode_count
        # Lessons get new serials after a resume, and these episodes belong to none of them.
        episodes = [episode._replace(lesson=-1) for episode in recent]
        self._recent.add(episodes, source=None, agents=len(recent))

    def add_episodes(self, episodes: Sequence[Episode], *, summarized: bool) -> None:
        """Record finished episodes. `summarized` is False once no more summaries will be made."""
        self.episode_count += len(episodes)
        if summarized:
            for episode in episodes:
                self.add_stats(episode_stats(episode))

    def add_cohort(self, cohort: Cohort, agents: int) -> None:
        """Record episodes for the current score, in the order in which they began."""
        self._recent.add(cohort.episodes, cohort.source, agents)

    def add_stats(self, stats: Iterable[PlayerStat]) -> None:
        for stat in stats:
            self._aggregator.add(*stat)

    def add_scene_stats(self, stats: Iterable[PlayerStat]) -> None:
        """Record values from Unity's StatsRecorder, and warn of the tags past the limit."""
        left_out: dict[str, None] = {}
        for stat in stats:
            if stat.key in self._scene_tags or len(self._scene_tags) < _MAX_SCENE_TAGS:
                self._scene_tags.add(stat.key)
                self._aggregator.add(*stat)
            else:
                left_out[stat.key] = None
        if left_out and self._throttle.is_due():
            log.warning(
                "A summary of %s holds %d of the scene's stats. At least %d are left out, such as "
                "%s. Record fewer keys with StatsRecorder.",
                self._behavior,
                _MAX_SCENE_TAGS,
                len(left_out),
                ", ".join(map(repr, list(left_out)[:3])),
            )

    def set_losses(self, statistics: Mapping[str, float]) -> None:
        self._losses = {tag: v for tag, v in statistics.items() if tag.startswith("Losses/")}

    def summarize_if_due(
        self, step: int, lessons: Mapping[str, int]
    ) -> tuple[Summary, Mapping[str, Sequence[float]]] | None:
        """Advance to a step. If a summary is due, return it with its histograms' samples."""
        self._rate.observe(step, self._elapsed_s())
        summary_step = step - step % self._summary_freq
        if summary_step <= self._summarized_step:
            return None
        self._summarized_step = summary_step
        gathered = self._aggregator
        self._aggregator = Aggregator()
        self._scene_tags.clear()
        scalars = gathered.scalars()
        scalars |= {f"{LESSON_NUMBER}{key}": n for key, n in lessons.items()}
        return Summary(self._behavior, summary_step, self._elapsed_s(), scalars), gathered.samples

    def recent(self) -> RecentStats:
        episodes = self.recent_episodes
        rewards = [episode.reward for episode in episodes]
        return RecentStats(
            episodes=self.episode_count,
            mean_reward=fmean(rewards) if episodes else None,
            episode_length=fmean(episode.decisions for episode in episodes) if episodes else None,
            losses=self._losses,
            steps_per_s=self._rate.per_second(self._elapsed_s()),
            mean_group_reward=mean_group_reward(episodes),
            reward_std=float(np.std(rewards)) if episodes else None,
        )


class Aggregator:
    """Reduces each tag's values to one point. Only histograms keep their samples."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[float, int]] = {}  # a sum and its divisor
        self.samples: dict[str, list[float]] = defaultdict(list)

    def add(self, tag: str, value: float, aggregation: Aggregation) -> None:
        if not math.isfinite(value):  # One NaN would hide all the other values.
            return
        total, count = self._totals.get(tag, (0.0, 0))
        match aggregation:
            case Aggregation.MOST_RECENT:
                self._totals[tag] = value, 1
            case Aggregation.SUM:
                self._totals[tag] = total + value, 1
            case _:
                self._totals[tag] = total + value, count + 1
        if aggregation == Aggregation.HISTOGRAM and len(self.samples[tag]) < _MAX_HISTOGRAM_SAMPLES:
            self.samples[tag].append(value)

    def scalars(self) -> dict[str, float]:
        return {tag: total / count for tag, (total, count) in self._totals.items()}
