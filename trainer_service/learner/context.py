"""What the trainers of one run share."""

import asyncio
import threading
import time
from collections.abc import Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from trainer_service.core.protocol import OutsideModel
from trainer_service.core.seeds import derive_seed
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.stats.run_stats import Summary
from trainer_service.learner.curriculum import Curriculum
from trainer_service.learner.ingest.worker_registry import WorkerRegistry
from trainer_service.learner.self_play.league import League
from trainer_service.learner.self_play.outside import read_outside_models
from trainer_service.learner.threads import Coordinator, OwnerThread
from trainer_service.restore.start import RunStart
from trainer_service.runs.run_folder import RunFolder
from trainer_service.saving.run_storage import RunStorage
from trainer_service.saving.status_files import StopReason
from trainer_service.stats.history import History
from trainer_service.stats.tensorboard import SummaryDetails
from trainer_service.stats.writer import GuardedWriter, StatsWriter

_Result = TypeVar("_Result")
_MAX_UNWRITTEN_SUMMARIES = 1000


class RunOutcome:
    """Whether and why the run has ended. The first error and the first reason are kept.

    Attributes:
        discards_play: Whether the last save is to be of the state before the present Play.
    """

    def __init__(self) -> None:
        self.is_over = threading.Event()
        self.error: Exception | None = None
        self.reason: StopReason | None = None
        self.discards_play = False

    def fail(self, error: Exception) -> None:
        if self.error is None:
            self.error = error
        self.is_over.set()

    def end(self, reason: StopReason) -> None:
        if self.reason is None:
            self.reason = reason
        self.is_over.set()


class RunContext:
    """The objects that belong to the whole run.

    Attributes:
        lockstep: Whether workers wait during updates (`--policy-lag 0`).
        storage: Only for calls on `storage_thread`, like all that touches the run's folder.
        announced: The behaviours that workers have announced.
        is_stopping: Whether the trainers have been told to stop.
        status_stale: Set this to have `result.json` and the other status files rewritten.
        save_finished: Set whenever any behaviour has been saved with its models.
        export_turn: Keeps exports, which are slow, from queueing up on the storage thread ahead of
            checkpoints.
    """

    def __init__(
        self,
        start: RunStart,
        folder: RunFolder,
        devices: Sequence[torch.device],
        *,
        lockstep: bool,
        writers: Sequence[StatsWriter],
        export_to: Path | None,
        stays_open: bool,
        command: bytes,
    ) -> None:
        settings = start.settings
        self.start = start
        self.stays_open = stays_open
        self.settings = settings
        self.options = settings.checkpoint_settings
        self.folder = folder
        self.devices = devices
        self.lockstep = lockstep
        self.export_to = export_to
        self.outcome = RunOutcome()
        self.export_turn = asyncio.Lock()
        self.announced: set[str] = set()
        self.is_stopping = False
        self.status_stale = asyncio.Event()
        self.save_finished = asyncio.Event()
        seed = settings.env_settings.seed
        parameters = settings.environment_parameters
        self.workers = WorkerRegistry(self.options.run_id, seed, settings.engine, lockstep=lockstep)
        steered = settings.steered_parameters
        self.curriculum = Curriculum(parameters, seed, start.curriculum, self.workers, steered)
        self.league = League(derive_seed(seed, "league"), start.learning_team)
        self.history = History(start.summaries)
        self.storage = RunStorage(folder, settings, start.summaries, command, self.outcome.fail)
        self.writers = [GuardedWriter(writer) for writer in writers]
        self._started_s = time.monotonic() - start.elapsed_s
        self.storage_thread = OwnerThread("storage")
        self.coordinator = Coordinator()
        self._unwritten: set[asyncio.Future[None]] = set()

    def elapsed_s(self) -> float:
        """Return the run's clock, which continues from the checkpoint after a resume."""
        return time.monotonic() - self._started_s

    async def outside_models(self, spec: BehaviorSpec) -> dict[int, OutsideModel]:
        """Read the models that the settings name to play a behaviour, or raise `CorralError`."""
        behaviors = {*self.announced, *self.settings.behaviors, *self.start.checkpoints}
        arguments = spec, self.settings, self.folder, behaviors
        return await self.storage_thread.run(read_outside_models, *arguments)

    def start_task(self, coroutine: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        """Run a coroutine in the background. An exception in it fails the run."""
        task = self.coordinator.start_task(coroutine)
        task.add_done_callback(self._on_task_done)
        return task

    def write_summary(
        self, summary: Summary, samples: Mapping[str, Sequence[float]], details: SummaryDetails
    ) -> None:
        self.history.add(summary)
        for writer in self.writers:
            writer.write(summary, samples)
        written = self.storage_thread.run(self.storage.write_summary, summary, samples, details)
        self._unwritten.add(written)
        written.add_done_callback(self._unwritten.discard)

    async def wait_for_slow_disk(self) -> None:
        """Bound the queue of summaries by slowing the run, since no row may be dropped."""
        if len(self._unwritten) > _MAX_UNWRITTEN_SUMMARIES:
            await asyncio.wait(self._unwritten)

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Exception):
            self.outcome.fail(error)
