"""One behaviour's training loop: take steps, update, broadcast the weights, save."""

import asyncio
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Self

from trainer_service.algorithms.registry import build_buffer
from trainer_service.config.auto import Recipe, describe_choices
from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.core.fragment import Fragment
from trainer_service.core.protocol import LATEST_SNAPSHOT, Delivery, OutsideModel, PlayerStat
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.stats.run_stats import BehaviorStats
from trainer_service.diagnostics.findings import log_finding
from trainer_service.learner.checkpoints import CheckpointBuilder
from trainer_service.learner.context import RunContext
from trainer_service.learner.ingest.connection import Connection
from trainer_service.learner.ingest.experience_queue import AdmittedDelivery, ExperienceQueue
from trainer_service.learner.ingest.pacing import Pacer, mean_lag
from trainer_service.learner.live_settings import LiveSettings
from trainer_service.learner.monitoring.best_policy import BestPolicyTracker
from trainer_service.learner.monitoring.diagnosis import Diagnosis
from trainer_service.learner.monitoring.monitor import ProgressMonitor
from trainer_service.learner.monitoring.steering import LimitKeeper
from trainer_service.learner.saver import Saver
from trainer_service.learner.self_play.hardest_to_beat import HardestToBeat
from trainer_service.learner.self_play.opponent_pool import OpponentPool
from trainer_service.learner.self_play.win_rates import WinRates
from trainer_service.learner.threads import OwnerThread
from trainer_service.learner.training_end import TrainingEnd
from trainer_service.learner.updater import Updater, UpdateResult, advance
from trainer_service.restore.behavior import stored_settings
from trainer_service.restore.start import BehaviorStart
from trainer_service.runs.checkpoint import Checkpoint
from trainer_service.runs.metadata import SelfPlayState
from trainer_service.runs.skill_levels import SkillLevels
from trainer_service.saving.checkpoint_manager import CheckpointManager, SavedElsewhereError
from trainer_service.saving.status_files import StopReason
from trainer_service.stats.time_use import BusyMeter

log = logging.getLogger(__name__)

_IDLE_POLL_S = 0.5  # how often an idle trainer checks whether a checkpoint is due
_UPDATE_SLICE_S = 0.5  # An abandoned update keeps its thread busy for at most this long.


class Trainer:
    """Connects one behaviour's experience queue, updater, monitor and saver.

    Attributes:
        has_unsaved_state: Whether training has begun, and its final save is still to come.
        newest_fragment: The last fragment to arrive, from which camera frames are shown.
    """

    def __init__(
        self,
        spec: BehaviorSpec,
        run: RunContext,
        settings: LiveSettings,
        updater: Updater,
        thread: OwnerThread,
        saver: Saver,
        start: BehaviorStart,
        levels: SkillLevels,
        outside: Mapping[int, OutsideModel],
    ) -> None:
        self.spec = spec
        self.settings = settings
        self.saver = saver
        self._run = run
        self._updater = updater
        self._thread = thread
        self._learned = updater.learned
        current = settings.current
        restored = updater.restored
        self._pacer = Pacer()
        self.queue = ExperienceQueue(
            spec.name,
            settings.end.step_limit,
            build_buffer(current),
            restored.counts,
            updater.assignment,
            self._learned.weights,
            self._pacer,
            lockstep=run.lockstep,
            inference=run.options.inference,
            on_admitted=self._record_delivery,
            on_change=self._wake_if_needed,
        )
        diagnosis = Diagnosis(spec, run, start, restored.counts.step, restored.source_score)
        steering = start.resumed.metadata.steering if start.resumed else {}
        keeper = LimitKeeper(current.stat_limits, run.curriculum, steering, restored.counts.step)
        best_policy = BestPolicyTracker(
            levels, lambda: self._checkpoints.policy(self._learned), run.curriculum, keeper
        )
        hardest = HardestToBeat(
            spec.name,
            run.league,
            lambda: self._checkpoints.averaged_policy(self._learned),
            keeper.limits,
        )
        self.monitor = ProgressMonitor(
            spec.name, run, settings, restored, diagnosis, best_policy, hardest, keeper
        )
        self._checkpoints: CheckpointBuilder = CheckpointBuilder(
            spec, run, settings, self.queue, self.monitor, saver, restored
        )
        # Under `--stay-open`, the state to go back to if this Play turns out to have another scene.
        self._before_play: tuple[Checkpoint, SkillLevels] | None = None
        self.update_time = BusyMeter()
        self.has_unsaved_state = False
        self.newest_fragment: Fragment | None = None
        self._first_step = restored.counts.step
        self._lag: float | None = None
        self._steps_per_gradient_step = 0.0  # in the last update
        self._has_work = asyncio.Event()
        if not run.options.inference:
            self._join_league(start, outside)
        self.update_end()  # A resumed run may have stopped improving already.

    @classmethod
    async def create(cls, spec: BehaviorSpec, run: RunContext) -> Self:
        """Build and restore the networks, on a new thread that then owns them.

        Raises:
            CorralError: The behaviour has no settings, or cannot be built or restored.
        """
        name = spec.name
        written = run.settings.for_behavior(name)
        outside = {} if run.options.inference else await run.outside_models(spec)
        manager = await run.storage_thread.run(
            CheckpointManager, name, run.settings, run.folder, run.export_to
        )
        thread = OwnerThread(f"train {name}")
        start = await thread.run(run.start.for_behavior, name)
        resumed = start.resumed
        stored = await thread.run(stored_settings, start) if written.auto else None
        recipe = Recipe(written, spec, stored)
        step = resumed.metadata.step if resumed else 0
        end = TrainingEnd(step, run.elapsed_s, needs_fixed_end=run.settings.measures_progress(name))
        settings = LiveSettings(name, recipe, resumed.metadata if resumed else None, end)
        if written.auto:
            log.info("--auto has chosen for %s: %s.", name, describe_choices(settings.configured))
        build_updater = partial(
            Updater,
            spec,
            settings.configured,
            run.settings,
            run.devices,
            manager.directory,
            start,
        )
        updater = await thread.run(build_updater)
        lessons = sum(run.curriculum.lessons.values())
        levels = await run.storage_thread.run(manager.adopt_existing_files, spec, resumed, lessons)
        saver = Saver(run, manager, settings.current, updater.restored.counts.step)
        return cls(spec, run, settings, updater, thread, saver, start, levels, outside)

    @property
    def levels(self) -> SkillLevels:
        return self.monitor.best_policy.levels

    @property
    def stop_reason(self) -> StopReason:
        """Why training has ended, once it has."""
        return "target_reward" if self.monitor.has_reached_target else self.settings.end.reason

    async def train(self) -> None:
        """Train to the end, and save. Cancelling this abandons the running update.

        Raises:
            CorralError: Training diverged.
        """
        queue = self.queue
        saver = self.saver
        self._run.start_task(saver.check_export(self._checkpoints.policy(self._learned)))
        while queue.is_update_due or queue.is_training:
            if queue.is_update_due:
                with self.update_time.busy():
                    await self._update()
            else:
                self._has_work.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_IDLE_POLL_S):
                        await self._has_work.wait()
            self.update_end()
            if queue.is_training and saver.schedule.is_due(queue.step) and not self._before_play:
                await self._start_scheduled_save()
        has_trained = queue.step > self._first_step
        if has_trained and self.stop_reason in ("max_time", "plateau"):
            log.info("%s %s", self.spec.name, self.settings.end.describe())
        await self._save_until_done()

    def subscribe(self, connection: Connection) -> None:
        if not self.queue.has_workers:
            watch = self.monitor.diagnosis.watch
            watch.begin_play()
            if self._run.stays_open and watch.is_watching:
                self._before_play = self.checkpoint(), self.levels
        self.queue.subscribe(connection)

    def unsubscribe(self, connection: Connection) -> None:
        self.monitor.remove_worker(connection)
        self.queue.unsubscribe(connection)
        if not self.queue.has_workers:
            self._accept_play()

    def deliver(self, connection: Connection, delivery: Delivery) -> None:
        size = self.settings.current.network_settings.memory_size
        fragment = delivery.fragment
        if fragment is not None and fragment.memory.shape[1] != size:
            raise ProtocolError(f"The memory of {self.spec.name!r} must have {size} floats.")
        if fragment is not None and delivery.decisions:
            self.newest_fragment = fragment
            version = self._learned.weights.version
            self._run.workers.record_lag(connection, version - int(fragment.policy_version.max()))
            self._watch_play(fragment)
        self.queue.deliver(connection, self.monitor.with_scene_stats(delivery))

    def record_scene_stats(self, stats: Sequence[PlayerStat], lesson: int) -> None:
        if self.queue.is_training or self._run.options.inference:
            self.monitor.record_scene_stats(stats, lesson)

    def update_end(self) -> None:
        """Move the end of training, which follows the live settings, the clock and the returns."""
        if self.queue.is_training:
            self.settings.update_end(self.queue.step, self.monitor.diagnosis.progress)
            self.queue.set_max_steps(self.settings.end.step_limit)

    def stats(self) -> BehaviorStats:
        league = self._run.league
        pool = league.self_play_pool(self.spec.name)
        return BehaviorStats(
            step=self.queue.step,
            max_steps=self.settings.current.max_steps,
            training=self.queue.is_training,
            policy_version=self._learned.weights.version,
            lag=self._lag,
            ledger=self.queue.ledger(),
            elo=pool.ratings[LATEST_SNAPSHOT] if pool else None,
            self_play=league.describe(self.spec.name, self.queue.step),
            win_rates=league.describe_win_rates(self.spec.name),
            score=self.monitor.score(),
            reached_target=self.monitor.has_reached_target,
            limits=list(self.monitor.keeper.limits),
            steered_reward=self.monitor.keeper.reward_from_weights(
                self.monitor.tracker.recent_episodes
            ),
            **self.monitor.tracker.recent()._asdict(),
            **self.monitor.diagnosis.stats(),
        )

    def checkpoint(self, *, is_interim: bool = False) -> Checkpoint:
        """Gather the state to save. Its tensors are from the last finished update."""
        return self._checkpoints.whole(self._learned, is_interim=is_interim)

    async def save(self) -> int:
        """Write a lasting checkpoint with its models, and return its step."""
        checkpoint = self.checkpoint()
        await self.saver.save(checkpoint, self.levels)
        await self.save_replay_buffer()
        return checkpoint.metadata.step

    async def save_change(self) -> None:
        """Write a checkpoint with a change from `corral set`. The models follow in the background.

        Raises:
            CorralError: The checkpoint could not be written.
        """
        self._accept_play()
        checkpoint = self.checkpoint(is_interim=True)
        await self.saver.save_checkpoint(checkpoint, self.levels, is_final=False)
        self._run.start_task(self.saver.repair_models())

    async def needs_final_save(self) -> bool:
        return self.has_unsaved_state or await self.saver.is_checkpoint_deleted()

    async def save_final_checkpoint(self) -> None:
        if self._before_play and self._run.outcome.discards_play:
            checkpoint, levels = self._before_play
        else:
            self.monitor.rank_policies(self.queue.step, is_final=True)
            checkpoint = self.checkpoint()
            levels = self.levels
        await self.saver.save_checkpoint(checkpoint, levels, is_final=True)

    async def save_replay_buffer(self) -> None:
        """Pause this behaviour's updates for the write, because a copy could double the memory."""
        run = self._run
        if not self._updater.has_replay_buffer:
            return
        if run.outcome.discards_play:  # The buffer has steps of the other scene.
            return
        if await run.storage_thread.run(run.storage.reclaim_folder):
            await self._thread.run(self._updater.save_replay_buffer)

    def _join_league(self, start: BehaviorStart, outside: Mapping[int, OutsideModel]) -> None:
        league = self._run.league
        name = self.spec.name
        restored = self._updater.restored
        settings = self.settings.opponents(self.queue.step)
        if self.settings.current.self_play:
            pool = OpponentPool(settings, restored.self_play, restored.opponents, outside)
            pool.add_snapshot_if_due(self.queue.step, self._learned.weights.safetensors)
            league.pools[name] = pool
        elif outside:
            league.pools[name] = OpponentPool(settings, SelfPlayState(), {}, outside, "versus")
        if start.resumed:
            league.win_rates[name] = WinRates(start.resumed.metadata.outside_results)

    def _record_delivery(self, admitted: AdmittedDelivery) -> None:
        queue = self.queue
        monitor = self.monitor
        has_new_score = monitor.record_episodes(admitted)
        if queue.is_training and has_new_score and monitor.check_target():
            queue.set_max_steps(0)
        monitor.record_games(admitted, self._learned.weights if queue.is_training else None)
        monitor.summarize_if_due(admitted.step)

    def _wake_if_needed(self) -> None:
        queue = self.queue
        is_save_due = queue.step >= self.saver.schedule.next_step
        if queue.is_update_due or is_save_due or not queue.is_training:
            self._has_work.set()

    async def _update(self) -> None:
        queue = self.queue
        # Read these first, because the queue admits more steps as soon as the update begins.
        step = queue.step
        lesson = self._run.curriculum.current.serial
        settings = self.settings.current
        load = None if self._run.lockstep else self._pacer.load  # Lockstep must ignore the clock.
        self.monitor.rank_policies(step)

        trajectories = queue.begin_update()
        measured = self.monitor.measurements(trajectories, self._updater.demo_returns)
        played_meanwhile = (load or 0.0) * self._steps_per_gradient_step
        self.settings.advance(step, measured._replace(steps_in_gradient_step=played_meanwhile))
        if settings.hyperparameters.is_on_policy:
            queue.resize(self.settings.current.hyperparameters.buffer_size)
        if pool := self._run.league.pools.get(self.spec.name):
            pool.settings = self.settings.opponents(step)
        lag = mean_lag(trajectories, self._learned.weights.version)
        self._lag = lag
        self.monitor.record_steps(trajectories, queue.step)

        progress = queue.step / max(1, settings.max_steps)
        result = await self._run_in_slices(self._updater.update(trajectories, settings, progress))

        self._learned = result.learned
        self._steps_per_gradient_step = len(trajectories) / (result.gradient_steps or math.inf)
        if not result.was_rolled_back:
            self.monitor.record_update(result, queue.step, lag, lesson)
        queue.finish_update(result.learned.weights, was_rolled_back=result.was_rolled_back)

    async def _run_in_slices(self, update: Iterator[UpdateResult | None]) -> UpdateResult:
        """Run an update on the behaviour's thread, and broadcast interim weights between slices."""
        queue = self.queue
        while True:
            until_s = min(queue.interim_weights_due_s, time.monotonic() + _UPDATE_SLICE_S)
            if result := await self._thread.run(advance, update, until_s):
                return result
            if time.monotonic() >= queue.interim_weights_due_s:
                weights = await self._thread.run(self._updater.interim_weights)
                if weights is not None:
                    queue.broadcast_interim_weights(weights)

    async def _start_scheduled_save(self) -> None:
        """Save while training goes on. Wait only if the previous save is unfinished."""
        previous = self.saver.background_save
        is_interim = self.saver.schedule.is_interim
        if previous and not previous.done() and is_interim:
            return
        save = self.saver.save_in_background(self.checkpoint(is_interim=is_interim), self.levels)
        if self._updater.has_replay_buffer and not is_interim:
            # Shielded, so that stopping the trainer does not abandon the save.
            has_succeeded = await asyncio.shield(save)
            if has_succeeded:
                await self.save_replay_buffer()
        if previous:
            await asyncio.wait([previous])

    async def _save_until_done(self) -> None:
        self.monitor.rank_policies(self.queue.step, is_final=True)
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
                self.has_unsaved_state = False
                return

    def _watch_play(self, fragment: Fragment) -> None:
        """Look for changed observations. Under `--stay-open`, end the run before it learns them."""
        diagnosis = self.monitor.diagnosis
        outcome = self._run.outcome
        finding = diagnosis.observe(fragment, self.queue.step)
        if finding and self._before_play:  # No warning, since the scene may suit an earlier run.
            outcome.discards_play = True
            outcome.end("scene_changed")
        elif finding:
            log_finding(self.spec.name, finding)
        elif not diagnosis.watch.is_watching:
            self._accept_play()

    def _accept_play(self) -> None:
        if not self._run.outcome.discards_play:
            self._before_play = None
