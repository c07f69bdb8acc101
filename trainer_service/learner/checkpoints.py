"""Gathering a behaviour's state from its owners into a checkpoint."""

import time
from dataclasses import dataclass
from pathlib import PurePath

from trainer_service.core.specs import BehaviorSpec
from trainer_service.learner.context import RunContext
from trainer_service.learner.ingest.experience_queue import ExperienceQueue
from trainer_service.learner.live_settings import LiveSettings
from trainer_service.learner.monitoring.monitor import ProgressMonitor
from trainer_service.learner.saver import Saver
from trainer_service.learner.updater import LearnedState
from trainer_service.restore.behavior import RestoredBehavior
from trainer_service.runs.averaging import with_average
from trainer_service.runs.checkpoint import Checkpoint
from trainer_service.runs.metadata import CheckpointMetadata


@dataclass(frozen=True)
class CheckpointBuilder:
    """Each method takes what has been learned as of the last finished update."""

    spec: BehaviorSpec
    run: RunContext
    settings: LiveSettings
    queue: ExperienceQueue
    monitor: ProgressMonitor
    saver: Saver
    restored: RestoredBehavior

    def whole(self, learned: LearnedState, *, is_interim: bool) -> Checkpoint:
        """Gather all that a resume needs."""
        name = self.spec.name
        max_steps = self.settings.current.max_steps
        policy = self.averaged_policy(learned)
        evidence, arrays = self.monitor.diagnosis.state()
        due_step = self.saver.schedule.due_step
        if self.restored.counts.step < max_steps <= self.queue.step:
            due_step = max_steps
        changes = {"is_interim": is_interim, "due_step": due_step, "evidence": evidence}
        pool = self.run.league.self_play_pool(name)
        return policy._replace(
            metadata=policy.metadata.model_copy(update=changes),
            history=self.run.history.of(name),
            opponents=dict(pool.snapshots) if pool else {},
            evidence={**arrays, **self.restored.inherited},
        )

    def averaged_policy(self, learned: LearnedState) -> Checkpoint:
        """As `policy`, with the running average of the weights if there is one."""
        return self.policy(learned)._replace(tensors=with_average(learned.tensors, learned.average))

    def policy(self, learned: LearnedState) -> Checkpoint:
        """Gather the policy that plays, without summaries, opponents or evidence."""
        run = self.run
        tracker = self.monitor.tracker
        counts = self.queue.counts()
        pool = run.league.self_play_pool(self.spec.name)
        metadata = CheckpointMetadata(
            spec=self.spec,
            settings=self.settings.configured.model_dump(mode="json"),
            step=counts.step,
            policy_version=learned.weights.version,
            ledger=counts.ledger,
            mean_reward=tracker.recent().mean_reward,
            created=time.time(),
            elapsed_s=run.elapsed_s(),
            is_interim=False,
            heard=counts.decisions_by_worker,
            episodes=tracker.episode_count,
            recent_episodes=tracker.recent_episodes,
            curriculum=run.curriculum.state(),
            random=learned.random_state,
            self_play=pool.state(run.league.learning_team) if pool else None,
            outside_results=run.league.win_rates[self.spec.name].state(),
            overrides=self.settings.overrides,
            score=self.monitor.score(),
            run_name=PurePath(run.workers.run_id).name,
            run_uuid=run.start.run_uuid,
            end_step=self.settings.current.max_steps,
            scene=self.settings.scene,
            steering=self.monitor.keeper.states,
            simulation=run.settings.simulation,
            mlagents_fingerprint=self.saver.manager.mlagents_fingerprint,
        )
        path = self.saver.manager.checkpoint_path(counts.step)
        return Checkpoint(path, metadata, learned.tensors)
