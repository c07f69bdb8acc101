"""The learner's interface to the server and the command. It hands each call to the coordinator."""

import io
import logging
import time
import weakref
from collections.abc import Callable, Coroutine, Iterator, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch

from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.core.fragment import Fragment
from trainer_service.core.output.file_transfer import FileChunk, chunk_file, chunk_folder
from trainer_service.core.protocol import Hello, LearnerMessage, Report
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.stats.run_stats import Frames, RunStats, Summary, WorkerStats, final_stats
from trainer_service.diagnostics.frames import newest_frames
from trainer_service.diagnostics.observation_profile import ObservationProfile
from trainer_service.learner.context import RunContext
from trainer_service.learner.controller import TrainerController
from trainer_service.learner.ingest.connection import Connection
from trainer_service.learner.reports import ReportRouter
from trainer_service.learner.set_command import SetResult, set_value
from trainer_service.learner.status import StatusReporter
from trainer_service.restore.start import RunStart
from trainer_service.runs.checkpoint import Checkpoint
from trainer_service.runs.run_folder import RunFolder
from trainer_service.saving.export import export_checkpoint
from trainer_service.stats.writer import StatsWriter

log = logging.getLogger(__name__)

_P = ParamSpec("_P")
_Result = TypeVar("_Result")
_MAX_QUEUED_REPORTS = 64  # Reports without a fragment are not limited by the send window.
_FULL_INBOX_POLL_S = 0.05


def _on_coordinator(
    method: Callable[Concatenate["Learner", _P], Coroutine[Any, Any, _Result]],
) -> Callable[Concatenate["Learner", _P], _Result]:
    """Turn a coroutine method into a blocking call for any thread but the coordinator."""

    @wraps(method)
    def call(self: "Learner", /, *args: _P.args, **kwargs: _P.kwargs) -> _Result:
        return self._run.coordinator.call(method(self, *args, **kwargs))

    return call


class Learner:
    """A whole run. Its public methods may be called from any thread.

    Attributes:
        outcome: Once `outcome.is_over` is set, the owner must call `close`.
    """

    def __init__(
        self,
        start: RunStart,
        folder: RunFolder,
        devices: Sequence[torch.device],
        *,
        lockstep: bool = False,
        writers: Sequence[StatsWriter] = (),
        export_to: Path | None = None,
        stays_open: bool = False,
        command: bytes = b"",
    ) -> None:
        """Restore the run if it is resumed, and start the coordinator.

        Args:
            folder: Already claimed.
            devices: One, or a GPU and the CPU for each behaviour to choose between.
            lockstep: Make the workers wait during updates (`--policy-lag 0`).
            writers: Get each summary on the coordinator thread, and so must never block.
            export_to: A folder that gets a copy of each behaviour's newest model.
            stays_open: When the essential worker leaves, save and wait. When that worker brings
                other sensors, actions or observations, end the run in good order.
            command: A record of the user's flags, to be kept for a resume.

        Raises:
            CorralError: The run cannot be resumed.
        """
        self._run = RunContext(
            start,
            folder,
            devices,
            lockstep=lockstep,
            writers=writers,
            export_to=export_to,
            stays_open=stays_open,
            command=command,
        )
        # The server still takes calls after `close`, so the coordinator lasts as long as this
        # object. No background task may refer to this object, or that would be for ever.
        weakref.finalize(self, self._run.coordinator.stop).atexit = False
        self.outcome = self._run.outcome
        self._controller = TrainerController(self._run)
        self._reports = ReportRouter(self._run, self._controller)
        self._status = StatusReporter(self._run, self._controller)
        self._start()

    # Workers' streams

    @_on_coordinator
    async def join(self, hello: Hello) -> Connection:
        """Welcome a worker. The caller must end the connection with `leave`.

        Raises:
            ProtocolError: The worker has another protocol version, or belongs to another run.
        """
        return self._reports.add_worker(hello)

    def receive(self, connection: Connection, report: Report) -> None:
        """Queue a worker's report, and wait if very many are queued already."""
        self._run.coordinator.post(connection.inbox.put_nowait, report)
        while connection.inbox.qsize() > _MAX_QUEUED_REPORTS and not connection.is_closed:
            time.sleep(_FULL_INBOX_POLL_S)

    def leave(self, connection: Connection, error: ProtocolError | None = None) -> None:
        """Queue the end of a worker's stream, with the error if a message was malformed."""
        self._run.coordinator.post(connection.inbox.put_nowait, error)

    # Reading the run

    @_on_coordinator
    async def stats(self, cursor: int | None = None) -> RunStats:
        """Describe the run, with the summaries written since the cursor if there is one."""
        return self._status.stats(cursor)

    def final_stats(self) -> RunStats:
        return final_stats(self.stats(cursor=0), self.outcome.reason)

    @_on_coordinator
    async def newest_summaries(self) -> dict[str, Summary]:
        return dict(self._run.history.newest)

    @_on_coordinator
    async def list_workers(self) -> list[WorkerStats]:
        return self._run.workers.describe()

    @_on_coordinator
    async def read_player_log(self, worker: str, player: int) -> str:
        """Ask a worker for the end of a player's logs, or raise `CorralError`."""
        return await self._reports.request_player_log(worker, player)

    def frames(self) -> list[Frames]:
        """Encode the newest frames of every camera, on the caller's thread."""
        frames: list[Frames] = []
        for spec, fragment in self._newest_fragments():
            frames += newest_frames(spec, fragment)
        return frames

    @_on_coordinator
    async def describe_scene(self) -> dict[str, tuple[BehaviorSpec, ObservationProfile]]:
        """Return each behaviour of the last Play, with what was observed at its start."""
        return self._controller.describe_scene()

    def download(self, *, whole_run: bool, best: bool = False) -> Iterator[FileChunk]:
        """Yield the run's folder, or else a model of each behaviour's current or best weights."""
        if whole_run:
            yield from chunk_folder(self._run.folder.path)
            return
        for file_name, checkpoint in self._checkpoints_by_model_name(best).items():
            yield from chunk_file(file_name, io.BytesIO(export_checkpoint(checkpoint)))

    # Steering the run

    @_on_coordinator
    async def remove_worker(self, name: str) -> None:
        self._run.workers.remove(name)

    @_on_coordinator
    async def set(self, name: str, value: float | None) -> SetResult:
        """Change an environment parameter or a live setting. None restores the configured value."""
        result = set_value(name, value, self._run.curriculum, self._controller.trainers)
        try:
            await self._controller.save_change()
        except CorralError as error:
            warning = f"{result.warning} The change is not saved yet. {error}".strip()
            return result._replace(warning=warning)
        self._run.status_stale.set()
        return result

    @_on_coordinator
    async def set_paused(self, paused: bool) -> None:
        if paused != self._run.workers.is_paused:
            log.info("Paused." if paused else "Resumed.")
        self._run.workers.broadcast(LearnerMessage(paused=paused))

    @_on_coordinator
    async def checkpoint(self) -> dict[str, int]:
        """Save every behaviour, and return the saved steps."""
        if self._run.options.inference:
            raise CorralError("A run under --inference saves nothing.")
        if self._run.is_stopping:
            raise CorralError("The run is stopping, and saves by itself.")
        steps = {}
        for name, trainer in self._controller.connected_trainers().items():
            steps[name] = await trainer.save()
        await self._status.write_files()
        return steps

    @_on_coordinator
    async def stop(self) -> dict[str, int]:
        """Ask the owner to end the run, wait until the run is saved, and return the final steps.

        Raises:
            CorralError: The run has failed, perhaps in that save.
        """
        log.info("Asked to stop. Saving, then stopping.")
        self.outcome.end("stop_request")
        await self._controller.all_saved.wait()
        await self._status.write_files()  # The caller may read the status files next.
        if self.outcome.error is not None:
            raise CorralError(f"The run ended with an error: {self.outcome.error}")
        return {name: trainer.queue.step for name, trainer in self._controller.trainers.items()}

    @_on_coordinator
    async def close(self, *, will_return: bool = False) -> None:
        """Save and export every behaviour, and only then tell the workers to exit.

        Args:
            will_return: The run is pre-empted, so the workers that can outlive it should wait.
        """
        run = self._run
        self.outcome.end("stop_request")
        self._status_task.cancel()
        self._controller.stop()
        await self._controller.save_all()
        await self._status.write_files()
        await self._reports.dismiss_workers(only_essential=will_return)
        await self._status.write_files()  # The workers' last reports are now in.
        await run.storage_thread.run(run.storage.close)

    @_on_coordinator
    async def _start(self) -> None:
        run = self._run
        checkpoints = run.start.checkpoints
        await self._controller.restore()
        if checkpoints:
            run.curriculum.log_changes_since(run.start.curriculum)
        if run.options.resume and not run.options.inference:
            await run.storage_thread.run(run.storage.drop_rows_after, checkpoints)
            for trainer in self._controller.all_trainers():
                await trainer.saver.repair_models()
            await self._status.write_files()
        self._status_task = run.start_task(self._status.keep_files_current())

    @_on_coordinator
    async def _checkpoints_by_model_name(self, best: bool) -> dict[str, Checkpoint]:
        checkpoints = {}
        for name, trainer in self._controller.connected_trainers().items():
            checkpoint = trainer.levels.best if best else trainer.checkpoint()
            if checkpoint is not None:
                checkpoints[self._run.folder.model(name, best=best).name] = checkpoint
        if not checkpoints:
            raise CorralError("There is no best model yet. The first episodes have not all ended.")
        return checkpoints

    @_on_coordinator
    async def _newest_fragments(self) -> list[tuple[BehaviorSpec, Fragment]]:
        return [
            (trainer.spec, trainer.newest_fragment)
            for trainer in self._controller.trainers.values()
            if trainer.newest_fragment is not None
        ]
