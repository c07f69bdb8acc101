"""What a behaviour's episodes decide: its statistics, lessons, Elo rating, target and score."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from trainer_service.config.auto import Measurements
from trainer_service.core.protocol import Delivery, PlayerStat, Weights
from trainer_service.core.scoring.cohorts import CohortQueue
from trainer_service.core.scoring.limits import total_excess
from trainer_service.core.scoring.score import Score, mean_return, mean_stats, score_episodes
from trainer_service.core.stats.episode_stats import RESUMED_FROM, STEERED_PARAMETER
from trainer_service.core.stats.update_stats import IMITATION_LOSS, LAG, REWARD_PER_STEP
from trainer_service.core.trajectories import Trajectories
from trainer_service.learner.context import RunContext
from trainer_service.learner.ingest.connection import Connection
from trainer_service.learner.ingest.experience_queue import AdmittedDelivery
from trainer_service.learner.live_settings import LiveSettings
from trainer_service.learner.monitoring.best_policy import BestPolicyTracker
from trainer_service.learner.monitoring.diagnosis import Diagnosis
from trainer_service.learner.monitoring.imitation import ImitationProgress, chance_of_lead
from trainer_service.learner.monitoring.steering import LimitKeeper
from trainer_service.learner.self_play.hardest_to_beat import HardestToBeat
from trainer_service.learner.updater import UpdateResult
from trainer_service.restore.behavior import RestoredBehavior
from trainer_service.stats.scene_stats import SceneStatCredit
from trainer_service.stats.tracker import StatsTracker

log = logging.getLogger(__name__)

_COMPARED_EPISODES = 20  # A hundred would mostly be those of older policies.


class ProgressMonitor:
    """Passes a behaviour's results to its tracker and diagnosis, the curriculum and the league.

    TensorBoard gets episodes as they end, as in ML-Agents. The score, the lessons and the findings
    get episodes in the order in which they began.
    """

    def __init__(
        self,
        behavior: str,
        run: RunContext,
        settings: LiveSettings,
        restored: RestoredBehavior,
        diagnosis: Diagnosis,
        best_policy: BestPolicyTracker,
        hardest: HardestToBeat,
        keeper: LimitKeeper,
    ) -> None:
        self._hardest = hardest
        self.keeper = keeper
        self.diagnosis = diagnosis
        self.best_policy = best_policy
        self.has_reached_target = False
        self._behavior = behavior
        self._run = run
        self._settings = settings
        step = restored.counts.step
        self._cohorts = CohortQueue(step)
        self._scene_stats = SceneStatCredit(settings.current.limits)
        cloning = settings.current.behavioral_cloning
        self._imitation = ImitationProgress() if cloning and cloning.teacher else None
        self.tracker = StatsTracker(behavior, step, settings.current.summary_freq, run.elapsed_s)
        if not run.options.inference:
            self.tracker.restore(restored.episode_count, restored.recent_episodes)
        if step:
            self.tracker.add_stats([PlayerStat(RESUMED_FROM, step)])

    def with_scene_stats(self, delivery: Delivery) -> Delivery:
        """Credit the stats so far to a delivery's episodes, before the delivery waits its turn."""
        return replace(delivery, episodes=self._scene_stats.credit(delivery.episodes))

    def record_episodes(self, admitted: AdmittedDelivery) -> bool:
        """Record a delivery's episodes, and return whether the score has changed."""
        connection, delivery, step, counts_as_steps = admitted
        finished = [each for each in delivery.episodes if not each.is_unfinished]
        self.tracker.add_episodes(finished, summarized=counts_as_steps)
        cohorts = []
        if not connection.is_closed:  # Otherwise its running episodes will never end.
            cohorts = self._cohorts.add(connection.number, delivery, step)
        agents = self._cohorts.agents
        for cohort in cohorts:
            if counts_as_steps:  # Once training has ended, the score stays that of the saved model.
                self.tracker.add_cohort(cohort, agents)
            self._run.workers.record_episodes(cohort.source.stream, self._behavior, cohort.episodes)
        episodes = [episode for cohort in cohorts for episode in cohort.episodes]
        if counts_as_steps and not self._run.options.inference:
            self.best_policy.add(cohorts)
            self.diagnosis.record_episodes(episodes, step, any_ended=bool(finished))
            settings = self._settings.current
            if self.keeper.steer(episodes, step, settings, self.diagnosis.reward_size):
                self.diagnosis.restart_progress(step)  # Earlier returns have less of the penalty.
        progress = self._settings.progress(step)
        self._run.curriculum.observe(self._behavior, episodes, progress, agents)
        return bool(cohorts)

    def remove_worker(self, connection: Connection) -> None:
        self._cohorts.remove_stream(connection.number)

    def record_steps(self, trajectories: Trajectories, step: int) -> None:
        """Take in the steps of an update that is about to run."""
        rows = trajectories.rows
        episodes = self.tracker.recent_episodes
        reward = (rows.reward + rows.group_reward)[trajectories.outcome].mean()
        lesson = self._run.curriculum.current.serial
        self._record_stats([PlayerStat(REWARD_PER_STEP, float(reward))], lesson)
        for name, weight in self._run.curriculum.weights.items():
            self.tracker.add_stats([PlayerStat(f"{STEERED_PARAMETER}{name}", weight)])
        limits = self.keeper.evidence(self.diagnosis.reward_size)
        self.diagnosis.examine(trajectories, self._settings.current, step, episodes, limits)

    def measurements(
        self, trajectories: Trajectories, demo_returns: Sequence[float]
    ) -> Measurements:
        """Describe the scene for `--auto`, as of an update's steps."""
        return Measurements(
            agents=len(trajectories.open_episodes),
            episode_length=self.tracker.recent().episode_length or 0.0,
            reward_interval=self.diagnosis.reward_interval,
            lead_over_demos=self._lead_over(demo_returns),
        )

    def _lead_over(self, demo_returns: Sequence[float]) -> float | None:
        latest = self.tracker.recent_episodes[-max(_COMPARED_EPISODES, self._cohorts.agents) :]
        if not (demo_returns and self._settings.current.reward_signals.extrinsic):
            return 0.0  # There is no return with which to overtake.
        if not latest:
            return None
        steered_reward = self.keeper.reward_from_weights(latest)
        return chance_of_lead([each.reward - steered_reward for each in latest], demo_returns)

    def record_games(self, admitted: AdmittedDelivery, weights: Weights | None) -> None:
        """Update self-play. The weights are None once the behaviour has finished training."""
        connection, delivery, step, _ = admitted
        serialized = weights.safetensors if weights else None
        stats = self._run.league.record(connection, delivery, step, serialized)
        self._record_stats(stats, self._run.curriculum.current.serial)

    def record_scene_stats(self, stats: Sequence[PlayerStat], lesson: int) -> None:
        self.tracker.add_scene_stats(stats)
        self._scene_stats.add(stats)
        self._run.curriculum.observe_scene_stats(self._behavior, stats, lesson)

    def record_update(self, result: UpdateResult, step: int, lag: float, lesson: int) -> None:
        self.tracker.set_losses(result.statistics)
        means = {**result.statistics, LAG: lag}
        stats = list(result.episode_rewards)
        stats += [PlayerStat(tag, value) for tag, value in means.items()]
        self._record_stats(stats, lesson)
        self.diagnosis.record_update(stats, result.probe)
        if self._imitation:
            self._imitation.add(step, result.statistics.get(IMITATION_LOSS))

    def summarize_if_due(self, step: int) -> None:
        if due := self.tracker.summarize_if_due(step, self._run.curriculum.lessons):
            summary, samples = due
            self._run.write_summary(summary, samples, self.diagnosis.take_details())

    def check_target(self) -> bool:
        """Return whether `target_reward` is reached within the limits, in the last lesson.

        A student must also act like its teacher, since its reward may not depend on its actions.
        """
        target = self._settings.current.target_reward
        curriculum = self._run.curriculum
        if target is None or curriculum.waiting_for(self._behavior):
            return False
        if self._imitation and not self._imitation.is_done:
            return False
        episodes = self.tracker.recent_episodes
        is_current = all(curriculum.is_current(each.lesson) for each in episodes)
        if not (is_current and self.tracker.has_full_sample):
            return False
        if mean_return(episodes) - self.keeper.reward_from_weights(episodes) < target:
            return False
        if total_excess(self.keeper.limits, mean_stats(episodes)):
            return False
        if score := score_episodes(episodes):
            log.info("%s has reached its target reward: %s.", self._behavior, score.describe())
            self.has_reached_target = True
        return self.has_reached_target

    def score(self) -> Score | None:
        """Return the score of the last episodes, or under self-play the rating."""
        episodes = self.tracker.recent_episodes
        pool = self._run.league.self_play_pool(self._behavior)
        score = pool.score() if pool else score_episodes(episodes)
        return score and score.with_stats(mean_stats(episodes))

    def rank_policies(self, step: int, *, is_final: bool = False) -> None:
        """Keep the best policy current. Call this before an update replaces the weights."""
        if self._settings.current.self_play:
            self.best_policy.rank_by_games(self._hardest, step, is_final=is_final)
            return
        self.best_policy.rank_by_returns(
            step,
            agents=self._cohorts.agents,
            open_since=self._cohorts.first_step,
            is_final=is_final,
        )

    def _record_stats(self, stats: Sequence[PlayerStat], lesson: int) -> None:
        self.tracker.add_stats(stats)
        self._run.curriculum.observe_stats(self._behavior, stats, lesson)
