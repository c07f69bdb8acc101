"""When one behaviour is saved. Its `CheckpointManager` does the writing, on the storage thread."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable

from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.output.logs import Throttle
from trainer_service.learner.context import RunContext
from trainer_service.runs.checkpoint import Checkpoint
from trainer_service.runs.skill_levels import SkillLevels
from trainer_service.saving.checkpoint_manager import CheckpointManager

log = logging.getLogger(__name__)

_RETRY_S = 10.0


class Saver:
    """Runs a behaviour's saves. Each save first puts back whatever has been deleted of the run.

    A save is a checkpoint followed by its models. The two are separate steps so that a run that
    must stop can write every behaviour's checkpoint first.
    """

    def __init__(
        self,
        run: RunContext,
        manager: CheckpointManager,
        settings: BehaviorSettings,
        step: int,
    ) -> None:
        self._run = run
        self.manager = manager
        interval = settings.steps_between_checkpoints
        seconds = run.options.checkpoint_seconds
        self.schedule = SaveSchedule(step, interval, seconds)
        self.background_save: asyncio.Task[bool] | None = None
        self._warnings: defaultdict[str, Throttle] = defaultdict(Throttle)  # by advice

    def save(self, checkpoint: Checkpoint, levels: SkillLevels) -> Awaitable[None]:
        """Queue the checkpoint at once, so that checkpoints reach the disk in the order taken.

        Awaiting the result writes the models, and raises `CorralError` if any write failed.
        """
        self.schedule.record_start(checkpoint.metadata.step, checkpoint.metadata.is_interim)
        written = self.save_checkpoint(checkpoint, levels, is_final=False)
        return self._finish_save(written, checkpoint.metadata.is_interim)

    def save_in_background(self, checkpoint: Checkpoint, levels: SkillLevels) -> asyncio.Task[bool]:
        """Start a save that only warns of a failure. The task's result is whether it succeeded."""
        advice = "Training goes on, and the save will be tried again."
        save = self.save(checkpoint, levels)
        self.background_save = self._run.start_task(self._or_warn(save, advice))
        return self.background_save

    def save_checkpoint(
        self, checkpoint: Checkpoint, levels: SkillLevels, *, is_final: bool
    ) -> Awaitable[None]:
        """Queue the writing of a checkpoint, and leave its models pending."""

        def write() -> None:
            self._run.storage.reclaim_folder()  # If that fails, the manager saves elsewhere.
            self.manager.save(checkpoint, levels, is_final=is_final)

        return self._run.storage_thread.run(write)

    async def is_checkpoint_deleted(self) -> bool:
        return await self._run.storage_thread.run(self.manager.is_checkpoint_deleted)

    async def save_models(self, *, is_final: bool = False) -> None:
        """Export the pending models. Once the run is stopping, they wait for the final save."""
        run = self._run
        has_more = True
        while has_more:
            async with run.export_turn:
                if run.is_stopping and not is_final:
                    return
                has_more = await run.storage_thread.run(self.manager.save_next_model, is_final)

    async def repair_models(self) -> None:
        """Export the pending models, such as those that a killed run left, and only warn."""
        await self._or_warn(self.save_models(), "The export will be tried again.")

    async def check_export(self, checkpoint: Checkpoint) -> None:
        """Export without writing, so that a failure shows at the start of a run, not at its end."""
        async with self._run.export_turn:
            if not self._run.is_stopping:
                await self._run.storage_thread.run(self.manager.models.try_export, checkpoint)

    def warn(self, error: CorralError, advice: str) -> None:
        if self._warnings[advice].is_due():
            log.warning("%s %s", error, advice)

    async def _finish_save(self, written: Awaitable[None], is_interim: bool) -> None:
        try:
            await written
            await self.save_models()
        except CorralError:
            self.schedule.record_failure(is_interim)
            raise
        self.schedule.record_success()
        self._warnings.clear()
        self._run.status_stale.set()
        self._run.save_finished.set()

    async def _or_warn(self, save: Awaitable[None], advice: str) -> bool:
        try:
            await save
        except CorralError as error:
            self.warn(error, advice)
            return False
        return True


class SaveSchedule:
    """Makes a lasting checkpoint due by steps or on request, and an interim checkpoint by time.

    Attributes:
        next_step: The next multiple of the step interval.
        due_step: The multiple for which a checkpoint is still to be taken, if any.
        retry_after_s: The pause after a failed save.
    """

    def __init__(
        self, step: int, interval: int, seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._interval = interval
        self._seconds = seconds
        self._clock = clock
        self.next_step = (step // interval + 1) * interval
        self.due_step: int | None = None
        self._saved_step = step
        self._due_s = clock() + seconds
        self._retry_s = 0.0
        self.retry_after_s = min(_RETRY_S, seconds)
        self._is_requested = False

    @property
    def is_interim(self) -> bool:
        return not self._is_requested

    def request(self) -> None:
        self._is_requested = True

    def request_interim(self) -> None:
        """Make an interim checkpoint due, even if the step has not moved."""
        self._saved_step = -1
        self._due_s = 0.0

    def is_due(self, step: int) -> bool:
        if step >= self.next_step:
            if self.due_step is None:
                self.due_step = self.next_step
            self.next_step = (step // self._interval + 1) * self._interval
            self.request()
        is_time = self._clock() >= self._due_s and step != self._saved_step
        return (self._is_requested or is_time) and self._clock() >= self._retry_s

    def record_start(self, step: int, is_interim: bool) -> None:
        self._saved_step = step
        self._due_s = math.inf
        if not is_interim:
            self._is_requested = False
        self.due_step = None

    def record_success(self) -> None:
        self._due_s = min(self._due_s, self._clock() + self._seconds)

    def record_failure(self, is_interim: bool) -> None:
        self.request_interim()
        if not is_interim:
            self.request()
        self._retry_s = self._clock() + self.retry_after_s
