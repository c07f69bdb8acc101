"""Describing the run, for its clients and for the status files in its folder."""

import asyncio
from dataclasses import replace

from trainer_service.config.overrides import LIVE_SETTINGS
from trainer_service.core.stats.run_stats import RunStats
from trainer_service.learner.context import RunContext
from trainer_service.learner.controller import TrainerController
from trainer_service.saving.status_files import StatusSnapshot
from trainer_service.stats.time_use import find_bottleneck

_MIN_WRITE_GAP_S = 0.2  # A script may call `corral set` in a loop.


class StatusReporter:
    """Only reads the run."""

    def __init__(self, run: RunContext, controller: TrainerController) -> None:
        self._run = run
        self._controller = controller

    def stats(self, cursor: int | None = None) -> RunStats:
        """Describe the run, with the summaries written since the cursor if there is one."""
        run = self._run
        trainers = self._controller.trainers
        history, next_cursor = run.history.since(cursor)
        updating = max((each.update_time.share() for each in trainers.values()), default=0.0)
        overridden_settings = {
            f"behaviors.{name}.{LIVE_SETTINGS[key]}": override.value
            for name, trainer in trainers.items()
            for key, override in trainer.settings.overrides.items()
        }
        return RunStats(
            run_id=run.options.run_id,
            state=self._state(),
            elapsed_s=run.elapsed_s(),
            workers=len(run.workers),
            behaviors={name: trainer.stats() for name, trainer in trainers.items()},
            lessons=dict(run.curriculum.lessons),
            history=history,
            cursor=next_cursor,
            time=find_bottleneck(run.workers.times(), updating, lockstep=run.lockstep),
            parameters=dict(run.curriculum.overrides) | overridden_settings,
            current_lessons=run.curriculum.describe(),
            troubles=run.workers.troubles(),
            steered=dict(run.curriculum.weights),
        )

    async def keep_files_current(self) -> None:
        """Write the status files whenever they have become stale, until this is cancelled."""
        while True:
            await self._run.status_stale.wait()
            await self.write_files()
            await asyncio.sleep(_MIN_WRITE_GAP_S)

    async def write_files(self) -> None:
        run = self._run
        trainers = self._controller.trainers
        run.status_stale.clear()
        if run.options.inference or not (trainers or run.start.checkpoints):
            return
        stats = self.stats()
        if not trainers:  # The stored configuration is still in place, so its lesson numbers stay.
            lessons = dict(run.start.curriculum.lessons)
            stats = replace(stats, lessons=lessons, current_lessons={})
        snapshot = StatusSnapshot(
            stats=stats,
            update_s={name: trainer.update_time.total_s for name, trainer in trainers.items()},
            diagnoses={
                trainer.spec.name: trainer.monitor.diagnosis.stats()
                for trainer in self._controller.all_trainers()
            },
            reason=run.outcome.reason if self._controller.all_saved.is_set() else None,
            error=run.outcome.error,
            absent=self._controller.absent,
            builds=dict(run.workers.builds),
        )
        await run.storage_thread.run(run.storage.write_status, snapshot)

    def _state(self) -> str:
        run = self._run
        if run.is_stopping:
            return "stopping"
        if run.workers.is_paused:
            return "paused"
        if not (self._controller.trainers and run.workers.has_player):
            return "waiting"
        return "inference" if run.options.inference else "training"
