"""One behaviour's training loop: take steps, update, broadcast the weights, save."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Self

from trainer_service.algorithms.registry import build_buffer
from trainer_service.config.auto import Recipe, describe_choices
from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.core.fragment import Fragment
from trainer_service.core.protocol import Delivery, PlayerStat
from trainer_service.core.run_stats import BehaviorStats
from trainer_service.core.specs import BehaviorSpec
from trainer_service.learner.context import OwnerThread, RunContext
from trainer_service.learner.diagnosis import Diagnosis
from trainer_service.learner.ingest.connection import Connection
from trainer_service.learner.ingest.experience_queue import ExperienceQueue
from trainer_service.learner.ingest.pacing import Pacer, mean_lag
from trainer_service.learner.live_settings import LiveSettings
from trainer_service.learner.monitor import ProgressMonitor
from trainer_service.learner.saver import Saver
from trainer_service.learner.self_play.opponent_pool import OpponentPool
from trainer_service.learner.updater import Updater, advance
from trainer_service.restore.behavior import find_start
from trainer_service.runs.checkpoint import Checkpoint
from trainer_service.runs.metadata import CheckpointMetadata
from trainer_service.saving.checkpoint_manager import CheckpointManager, SavedElsewhereError
from trainer_service.stats.time_use import BusyMeter

log = logging.getLogger(__name__)

_MAX_INT64 = 2**63 - 1  # People write max_steps: 2e31 for "never stop".
_IDLE_POLL_S = 0.5  # how often an idle trainer checks whether a checkpoint is due
_UPDATE_SLICE_S = 0.5  # An abandoned update keeps its thread busy for at most this long.


class Trainer:
    """Connects one behaviour's experience queue, updater, monitor and saver.

    Attributes:
        needs_final_save: Whether a checkpoint must still be written before the run ends.
        newest_fragment: The last to arrive, from which frames are shown.
    """

    def __init__(
        self,
        spec: BehaviorSpec,
        run: RunContext,
        settings: LiveSettings,
        updater: Updater,
        thread: OwnerThread,
        saver: Saver,
    ) -> None:
        self.spec, self.settings, self.saver, self._run = spec, settings, saver, run
        self._updater, self._thread, self._learned = updater, thread, updater.learned
        current, restored = settings.current, updater.restored
        self.queue = ExperienceQueue(
            spec.name,
            current.max_steps,
            build_buffer(current),
            restored.counts,
            updater.assignment,
            self._learned.weights,
            Pacer(),
            lockstep=run.lockstep,
            inference=run.options.inference,
        )
        best_model = run.folder.model(spec.name, best=True).name
        diagnosis = Diagnosis(
            spec, run, restored.counts.step, best_model, is_untrained=updater.is_untrained
        )
        self.monitor = ProgressMonitor(spec.name, run, settings, restored, diagnosis)
        self.update_time, self.needs_final_save = BusyMeter(), False
        self.newest_fragment: Fragment | None = None
        self._lag: float | None = None
        self._has_work = asyncio.Event()
        if current.self_play and not run.options.inference:
            pool = OpponentPool(current.self_play, restored.self_play, restored.opponents)
            pool.add_snapshot_if_due(self.queue.step, self._learned.weights.safetensors)
            run.league.add_behavior(spec.name, pool)

    @classmethod
    async def create(cls, spec: BehaviorSpec, run: RunContext, resumed: Checkpoint | None) -> Self:
        """Build and restore the networks, on a new thread that then owns them.

        Raises:
            CorralError: The behaviour has no settings, or cannot be built or restored.
        """
        name, written = spec.name, run.settings.for_behavior(spec.name)
        manager = await run.storage_thread.run(
            CheckpointManager, name, run.settings, run.folder, run.export_to
        )
        thread = OwnerThread(f"train {name}")
        start = await thread.run(find_start, name, run.settings, manager.directory, resumed)
        recipe = Recipe(written, spec, await thread.run(start.settings) if written.auto else None)
        overrides, step = (
            (resumed.metadata.overrides, resumed.metadata.step) if resumed else ({}, 0)
        )
        settings = LiveSettings(name, recipe, overrides, step)
        if written.auto:
            log.info("--auto has chosen for %s: %s.", name, describe_choices(settings.configured))
        arguments = spec, settings.configured, run.settings, run.devices, manager.directory, start
        updater = await thread.run(partial(Updater, *arguments, lockstep=run.lockstep))
        lessons = sum(run.curriculum.lessons.values())
        levels = await run.storage_thread.run(manager.adopt_existing_files, spec, resumed, lessons)
        saver = Saver(run, manager, settings.current, updater.restored.counts.step, levels)
        return cls(spec, run, settings, updater, thread, saver)

    async def train(self) -> None:
        """Train to the end, and save. Cancelling this abandons the running update.

        Raises:
            CorralError: Training diverged.
        """
        queue, saver = self.queue, self.saver
        self._run.start_task(saver.check_export(self.checkpoint()))
        while queue.is_update_due or queue.is_training:
            if queue.is_update_due:
                with self.update_time.busy():
                    await self._update()
            else:
                self._has_work.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_IDLE_POLL_S):
                        await self._has_work.wait()
            if queue.is_training and saver.schedule.is_due(queue.step):
                await self._start_scheduled_save()
        await self._save_until_done()

    def subscribe(self, connection: Connection) -> None:
        self.queue.subscribe(connection)
        self._admit_deliveries()

    def unsubscribe(self, connection: Connection) -> None:
        self.queue.unsubscribe(connection)
        self._admit_deliveries()

    def deliver(self, connection: Connection, delivery: Delivery) -> None:
        size = self.settings.current.network_settings.memory_size
        if delivery.fragment is not None and delivery.fragment.memory.shape[1] != size:
            raise ProtocolError(f"The memory of {self.spec.name!r} must have {size} floats.")
        if (fragment := delivery.fragment) is not None and delivery.decisions:
            self.newest_fragment, version = fragment, self._learned.weights.version
            self._run.workers.record_lag(connection, version - int(fragment.policy_version.max()))
        self.queue.deliver(connection, delivery)
        self._admit_deliveries()

    def record_scene_stats(self, stats: Sequence[PlayerStat], lesson: int) -> None:
        if self.queue.is_training or self._run.options.inference:
            self.monitor.record_scene_stats(stats, lesson)

    def apply_settings(self) -> None:
        """Act on a change of the live settings, and have it saved."""
        self.queue.set_max_steps(self.settings.current.max_steps)
        self.saver.schedule.request_interim()
        self._admit_deliveries()

    def stats(self) -> BehaviorStats:
        return BehaviorStats(
            step=self.queue.step,
            max_steps=min(self.settings.current.max_steps, _MAX_INT64),
            training=self.queue.is_training,
            policy_version=self._learned.weights.version,
            lag=self._lag,
            ledger=self.queue.ledger(),
            elo=self._run.league.rating(self.spec.name),
            self_play=self._run.league.describe(self.spec.name),
            reached_target=self.monitor.has_reached_target,
            **self.monitor.tracker.recent()._asdict(),
            **self.monitor.diagnosis.stats(),
        )

    def checkpoint(self, *, is_interim: bool = False) -> Checkpoint:
        """Gather the state to save. Its tensors are from the last finished update."""
        run, name, tracker = self._run, self.spec.name, self.monitor.tracker
        counts, (self_play, opponents) = self.queue.counts(), run.league.state(name)
        metadata = CheckpointMetadata(
            spec=self.spec,
            settings=self.settings.configured.model_dump(mode="json"),
            step=counts.step,
            policy_version=self._learned.weights.version,
            ledger=counts.ledger,
            mean_reward=tracker.recent().mean_reward,
            created=time.time(),
            elapsed_s=run.elapsed_s(),
            is_interim=is_interim,
            heard=counts.decisions_by_worker,
            episodes=tracker.episode_count,
            recent_episodes=tracker.recent_episodes,
            curriculum=run.curriculum.state(),
            random=self._learned.random_state,
            self_play=self_play,
            overrides=self.settings.overrides,
            run_name=PurePath(run.workers.run_id).name,
        )
        path = self.saver.manager.checkpoint_path(counts.step)
        return Checkpoint(path, metadata, self._learned.tensors, run.history.of(name), opponents)

    async def save(self) -> int:
        """Write a lasting checkpoint with its models, and return its step."""
        checkpoint = self.checkpoint()
        await self.saver.save(checkpoint)
        await self.save_replay_buffer()
        return checkpoint.metadata.step

    def save_again(self) -> None:
        """Replace a checkpoint that has been deleted from the disk."""
        self.needs_final_save = True
        if not self._run.is_stopping:
            self.saver.save_in_background(self.checkpoint())

    async def save_final_checkpoint(self) -> None:
        self._track_best()
        await self.saver.save_final_checkpoint(self.checkpoint())

    async def save_replay_buffer(self) -> None:
        """Pause this behaviour's updates for the write, because a copy could double the memory."""
        run = self._run
        if self._updater.has_replay_buffer and await run.storage_thread.run(
            run.folder.lease.is_ours
        ):
            await self._thread.run(self._updater.save_replay_buffer)

    def _admit_deliveries(self) -> None:
        """Record each delivery before acknowledging it, so new lessons and lineups arrive first."""
        queue, monitor = self.queue, self.monitor
        while admitted := queue.admit_next():
            monitor.record_episodes(admitted)
            if queue.is_training and admitted.delivery.episodes and monitor.check_target():
                queue.set_max_steps(0)
            monitor.record_games(admitted, self._learned.weights if queue.is_training else None)
            monitor.summarize_if_due(admitted.step)
        queue.acknowledge()
        is_save_due = queue.step >= self.saver.schedule.next_step
        if queue.is_update_due or is_save_due or not queue.is_training:
            self._has_work.set()

    async def _update(self) -> None:
        queue, updater = self.queue, self._updater
        self._track_best()
        trajectories, lesson = queue.begin_update(), self._run.curriculum.current.serial
        settings = self.settings.current
        self.settings.advance(queue.step, agents=len(trajectories.open_episodes))
        if settings.hyperparameters.is_on_policy:
            queue.resize(self.settings.current.hyperparameters.buffer_size)
        self._admit_deliveries()
        self._lag = lag = mean_lag(trajectories, self._learned.weights.version)
        self.monitor.record_steps(trajectories, queue.step)
        progress = self.settings.progress(queue.step)
        update = updater.update(trajectories, settings, progress, queue.idle_until_s)
        result = None
        while result is None:
            until_s = min(queue.interim_weights_due_s, time.monotonic() + _UPDATE_SLICE_S)
            result = await self._thread.run(advance, update, until_s)
            is_due = result is None and time.monotonic() >= queue.interim_weights_due_s
            if is_due and (weights := await self._thread.run(updater.interim_weights)):
                queue.broadcast_interim_weights(weights)
                self._admit_deliveries()
        self._learned = result.learned
        if not result.was_rolled_back:
            self.monitor.record_update(result, lag, lesson)
        queue.finish_update(result.learned.weights, was_rolled_back=result.was_rolled_back)
        self._admit_deliveries()

    async def _start_scheduled_save(self) -> None:
        """Training continues during the save, and waits only if the save before is unfinished."""
        previous, is_interim = self.saver.background_save, self.saver.schedule.is_interim
        if previous and not previous.done() and is_interim:
            return
        saved = self.saver.save_in_background(self.checkpoint(is_interim=is_interim))
        # Shielded, so that stopping the trainer does not abandon the save.
        if self._updater.has_replay_buffer and not is_interim and await asyncio.shield(saved):
            await self.save_replay_buffer()
        if previous:
            await asyncio.wait([previous])

    async def _save_until_done(self) -> None:
        self._track_best()
        advice = "The run waits to try again. Meanwhile, corral pull fetches the model."
        while True:
            try:
                await self.save()
            except CorralError as error:
                self.saver.warn(error, advice)
                if isinstance(error, SavedElsewhereError):
                    return
                await asyncio.sleep(self.saver.schedule.retry_after_s)
            else:
                self.needs_final_save = False
                return

    def _track_best(self) -> None:
        """Score the policy that has played most recently, before an update replaces it."""
        if (score := self.monitor.score()) and self.saver.is_best(score):
            self.saver.set_best(self.checkpoint(), score)
