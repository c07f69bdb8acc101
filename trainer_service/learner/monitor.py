"""What a behaviour's episodes decide: its statistics, lessons, Elo rating, target and score."""

import logging
from collections.abc import Sequence
from itertools import starmap

from trainer_service.core.episode_stats import ELO, RESUMED_FROM, mean_return
from trainer_service.core.protocol import PlayerStat, Weights
from trainer_service.core.trajectories import Trajectories
from trainer_service.core.update_stats import LAG, REWARD_PER_STEP
from trainer_service.learner.context import RunContext
from trainer_service.learner.diagnosis import Diagnosis
from trainer_service.learner.ingest.experience_queue import AdmittedDelivery
from trainer_service.learner.live_settings import LiveSettings
from trainer_service.learner.updater import UpdateResult
from trainer_service.restore.behavior import RestoredBehavior
from trainer_service.runs.metadata import Score
from trainer_service.stats.recent_episodes import RECENT_EPISODES, Source
from trainer_service.stats.tracker import StatsTracker

log = logging.getLogger(__name__)


class ProgressMonitor:
    """Passes a behaviour's results to its tracker and diagnosis, the curriculum and the league."""

    def __init__(
        self,
        behavior: str,
        run: RunContext,
        settings: LiveSettings,
        restored: RestoredBehavior,
        diagnosis: Diagnosis,
    ) -> None:
        self.diagnosis = diagnosis
        self._behavior, self._run, self._settings = behavior, run, settings
        summary_freq, self.has_reached_target = settings.current.summary_freq, False
        self.tracker = StatsTracker(behavior, restored.counts.step, summary_freq, run.elapsed_s)
        if not run.options.inference:
            self.tracker.restore(restored.episode_count, restored.recent_episodes)
        if restored.counts.step:
            self.tracker.add_stats([PlayerStat(RESUMED_FROM, restored.counts.step)])

    def record_episodes(self, admitted: AdmittedDelivery) -> None:
        episodes, progress = admitted.delivery.episodes, self._settings.progress(admitted.step)
        self._run.curriculum.observe(self._behavior, episodes, progress)
        self._run.workers.record_episodes(admitted.connection, self._behavior, episodes)
        source = Source((hello := admitted.connection.hello).instance, len(hello.players))
        self.tracker.add_episodes(episodes, source, summarized=admitted.counts_as_steps)
        if admitted.counts_as_steps and not self._run.options.inference:
            self.diagnosis.record_episodes(episodes, admitted.step)

    def record_steps(self, trajectories: Trajectories, step: int) -> None:
        """Take in the steps of an update that is about to run."""
        rows, episodes = trajectories.rows, self.tracker.recent_episodes
        reward = (rows.reward + rows.group_reward)[trajectories.outcome].mean()
        lesson = self._run.curriculum.current.serial
        self._record_stats([PlayerStat(REWARD_PER_STEP, float(reward))], lesson)
        self.diagnosis.examine(trajectories, self._settings.current, step, episodes)

    def record_games(self, admitted: AdmittedDelivery, weights: Weights | None) -> None:
        """Update self-play. The weights are None once the behaviour has finished training."""
        connection, delivery, step, _ = admitted
        serialized = weights.safetensors if weights else None
        ratings = self._run.league.record(connection, delivery, step, serialized)
        stats = [PlayerStat(ELO, rating) for rating in ratings]
        self._record_stats(stats, self._run.curriculum.current.serial)

    def record_scene_stats(self, stats: Sequence[PlayerStat], lesson: int) -> None:
        self.tracker.add_scene_stats(stats)
        self._run.curriculum.observe_stats(self._behavior, stats, lesson)

    def record_update(self, result: UpdateResult, lag: float, lesson: int) -> None:
        self.tracker.set_losses(result.statistics)
        means = starmap(PlayerStat, {**result.statistics, LAG: lag}.items())
        self._record_stats(stats := [*result.episode_rewards, *means], lesson)
        self.diagnosis.record_update(stats)

    def summarize_if_due(self, step: int) -> None:
        if summary_and_samples := self.tracker.summarize_if_due(step, self._run.curriculum.lessons):
            self._run.write_summary(*summary_and_samples, self.diagnosis.take_details())

    def check_target(self) -> bool:
        """Return whether `target_reward` is reached, in the behaviour's last lesson."""
        target = self._settings.current.target_reward
        if target is None or self._run.curriculum.waiting_for(self._behavior):
            return False
        if (reward := self._recent_return()) is not None and reward >= target:
            log.info("%s has reached its target reward, with %.3f.", self._behavior, reward)
            self.has_reached_target = True
        return self.has_reached_target

    def score(self) -> Score | None:
        """Rank the current policy for the best model, once it has played enough episodes."""
        if (reward := self._recent_return()) is None:
            return None
        lessons, elo = self._run.curriculum.lessons, self._run.league.rating(self._behavior)
        return Score(sum(lessons.values()), reward if elo is None else elo)

    def _recent_return(self) -> float | None:
        """Average a full window of episodes, if all of them began in the current lesson."""
        episodes, is_current = self.tracker.recent_episodes, self._run.curriculum.is_current
        is_full = sum(is_current(episode.lesson) for episode in episodes) == RECENT_EPISODES
        return mean_return(episodes) if is_full else None

    def _record_stats(self, stats: Sequence[PlayerStat], lesson: int) -> None:
        self.tracker.add_stats(stats)
        self._run.curriculum.observe_stats(self._behavior, stats, lesson)
