"""The learner's interface to the server and the command. It hands each call to the coordinator."""

import asyncio
import io
import logging
import threading
import time
import weakref
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch

from trainer_service.config.overrides import LIVE_SETTINGS
from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.core.fragment import Fragment
from trainer_service.core.output.file_transfer import FileChunk, chunk_file, chunk_folder
from trainer_service.core.protocol import Hello, LearnerMessage, Report
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.stats.run_stats import Frames, RunStats, Summary, WorkerStats, final_stats
from trainer_service.diagnostics.frames import newest_frames
from trainer_service.diagnostics.observation_profile import ObservationProfile
from trainer_service.learner.context import RunContext
from trainer_service.learner.controller import SceneChangedError, TrainerController
from trainer_service.learner.ingest.connection import Connection
from trainer_service.learner.set_command import SetResult, set_value
from trainer_service.learner.trainer import Trainer
from trainer_service.restore.start import RunStart
from trainer_service.runs.checkpoint import Checkpoint
from trainer_service.runs.run_folder import RunFolder
from trainer_service.saving.export import export_checkpoint
from trainer_service.saving.status_files import RunStatus
from trainer_service.stats.time_use import find_bottleneck
from trainer_service.stats.writer import StatsWriter

log = logging.getLogger(__name__)

_P = ParamSpec("_P")
_Result = TypeVar("_Result")
_FOLDER_CHECK_S = 0.2
_MAX_QUEUED_REPORTS, _FULL_INBOX_POLL_S = 64, 0.05  # Only fragments have a send window.
_WORKER_EXIT_TIMEOUT_S = 15.0
_LOG_TIMEOUT_S = 5.0


def _on_coordinator(
    method: Callable[Concatenate["Learner", _P], Coroutine[Any, Any, _Result]],
) -> Callable[Concatenate["Learner", _P], _Result]:
    """Turn a coroutine method into a blocking call for any thread but the coordinator."""

    @wraps(method)
    def call(self: "Learner", /, *args: _P.args, **kwargs: _P.kwargs) -> _Result:
        return asyncio.run_coroutine_threadsafe(method(self, *args, **kwargs), self._loop).result()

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
            stays_open: When the essential worker leaves, save and wait. When it brings other
                sensors, actions or observations, end the run in good order.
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
        self.outcome = self._run.outcome
        self._controller = TrainerController(self._run)
        self._is_saved = asyncio.Event()
        self._worker_tasks: dict[asyncio.Task[None], Connection] = {}
        self._loop = loop = asyncio.new_event_loop()
        threading.Thread(target=_run_loop, args=[loop], name="coordinator", daemon=True).start()
        # Not in `close`, because the server still takes calls after that.
        weakref.finalize(self, loop.call_soon_threadsafe, loop.stop).atexit = False
        self._start()

    @_on_coordinator
    async def join(self, hello: Hello) -> Connection:
        """Welcome a worker. The caller must end the connection with `leave`.

        Raises:
            ProtocolError: The worker has another protocol version, or belongs to another run.
        """
        connection = self._run.workers.join(hello)
        task = self._run.start_task(self._serve_worker(connection))
        self._worker_tasks[task] = connection
        task.add_done_callback(self._worker_tasks.pop)
        return connection

    def receive(self, connection: Connection, report: Report) -> None:
        """Queue a worker's report, and wait if very many are queued already."""
        self._loop.call_soon_threadsafe(connection.inbox.put_nowait, report)
        while connection.inbox.qsize() > _MAX_QUEUED_REPORTS and not connection.is_closed:
            time.sleep(_FULL_INBOX_POLL_S)

    def leave(self, connection: Connection, error: ProtocolError | None = None) -> None:
        """Queue the end of a worker's stream, with the error if a message was malformed."""
        self._loop.call_soon_threadsafe(connection.inbox.put_nowait, error)

    @_on_coordinator
    async def stats(self, cursor: int | None = None) -> RunStats:
        """Describe the run, with the summaries written since the cursor if there is one."""
        return self._stats(cursor)

    def final_stats(self) -> RunStats:
        return final_stats(self.stats(cursor=0), self.outcome.reason)

    @_on_coordinator
    async def list_workers(self) -> list[WorkerStats]:
        return self._run.workers.describe()

    @_on_coordinator
    async def remove_worker(self, name: str) -> None:
        self._run.workers.remove(name)

    @_on_coordinator
    async def read_player_log(self, worker: str, player: int) -> str:
        """Ask a worker for the end of a player's logs, or raise `CorralError`."""
        if error := self._run.workers.failure_of(worker):
            return error
        connection = self._run.workers.find(worker)[-1]
        if player not in connection.hello.players:
            raise CorralError(f"{worker} has no player {player}.")
        answer = connection.awaited_logs.setdefault(player, self._loop.create_future())
        connection.send(LearnerMessage(log_requests=frozenset([player])))
        if not (await asyncio.wait([answer], timeout=_LOG_TIMEOUT_S))[0]:
            raise CorralError(f"{worker} has not answered in {_LOG_TIMEOUT_S:g} s.")
        return answer.result()

    def frames(self) -> list[Frames]:
        """Encode the newest frames of every camera, on the caller's thread."""
        return [each for pair in self._newest_fragments() for each in newest_frames(*pair)]

    @_on_coordinator
    async def newest_summaries(self) -> dict[str, Summary]:
        return dict(self._run.history.newest)

    @_on_coordinator
    async def set(self, name: str, value: float | None) -> SetResult:
        """Change an environment parameter or a live setting. None restores the configured value."""
        result = set_value(name, value, self._run.curriculum, self._controller.trainers)
        try:
            await self._controller.save_change()
        except CorralError as error:
            warning = f"{result.warning} The change is not saved yet. {error}".strip()
            return result._replace(warning=warning)
        self._run.is_status_stale = True
        return result

    @_on_coordinator
    async def describe_scene(self) -> dict[str, tuple[BehaviorSpec, ObservationProfile]]:
        """Return each behaviour of the last Play, with what was observed at its start."""
        scene = {}
        for name, spec in self._controller.announced.items():
            trainer = self._controller.trainers.get(name)
            play = ObservationProfile()
            if trainer and self.outcome.discards_play:
                play = trainer.monitor.diagnosis.watch.play
            scene[name] = spec, play
        return scene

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
        steps = {name: await trainer.save() for name, trainer in self._connected().items()}
        await self._write_status()
        return steps

    def download(self, *, whole_run: bool, best: bool = False) -> Iterator[FileChunk]:
        """Yield the run's folder, or else a model of each behaviour's current or best weights."""
        if whole_run:
            yield from chunk_folder(self._run.folder.path)
            return
        for file_name, checkpoint in self._checkpoints_by_model_name(best).items():
            yield from chunk_file(file_name, io.BytesIO(export_checkpoint(checkpoint)))

    @_on_coordinator
    async def stop(self) -> dict[str, int]:
        """Ask the owner to end the run, wait until it is saved, and return the final steps.

        Raises:
            CorralError: The run has failed, perhaps in that save.
        """
        log.info("Asked to stop. Saving, then stopping.")
        self.outcome.end("stop_request")
        await self._is_saved.wait()
        await self._write_status()  # The caller may read the status files next.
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
        self._controller.stop()
        self._folder_task.cancel()
        with suppress(CorralError):  # The saves will report a folder that has been taken over.
            await self._restore_deleted_files()
        await self._controller.save_all()
        self._is_saved.set()
        await self._write_status()
        run.workers.dismiss(only_essential=will_return)
        leaving = [
            task
            for task, connection in self._worker_tasks.items()
            if connection.hello.is_essential or not will_return
        ]
        if leaving:
            await asyncio.wait(leaving, timeout=_WORKER_EXIT_TIMEOUT_S)
        await self._write_status()  # The workers' last reports are now in.
        await run.storage_thread.run(run.storage.close)

    @_on_coordinator
    async def _start(self) -> None:
        run = self._run
        checkpoints = self._run.start.checkpoints
        await self._controller.restore()
        if checkpoints:
            run.curriculum.log_changes_since(run.start.curriculum)
        if run.options.resume and not run.options.inference:
            await run.storage_thread.run(run.storage.drop_rows_after, checkpoints)
            for trainer in self._controller.all_trainers():
                await trainer.saver.repair_models()
            await self._write_status()
        self._folder_task = run.start_task(self._maintain_folder())

    async def _serve_worker(self, connection: Connection) -> None:
        """Handle one worker's reports in order, until its stream ends or it is refused."""
        run = self._run
        refusal = None
        while refusal is None and (report := await connection.inbox.get()) is not None:
            try:
                if isinstance(report, ProtocolError):
                    raise report
                await self._handle_report(connection, report)
            except ProtocolError as error:
                refusal = error
                self._on_worker_failure(connection, error)
            except Exception as error:  # The worker stays, to be stopped once the run is saved.
                self.outcome.fail(error)
        connection.close(refusal)
        run.workers.leave(connection)
        run.league.remove_worker(connection)
        for trainer in self._controller.trainers.values():
            trainer.unsubscribe(connection)

    async def _handle_report(self, connection: Connection, report: Report) -> None:
        run = self._run
        trainers = self._controller.trainers
        hello = connection.hello
        await run.wait_for_slow_disk()
        if run.workers.was_removed(connection):
            return
        for notice in report.notices:
            prefix = "" if hello.is_essential else f"{hello.name}: "
            log.log(notice.level, "%s%s", prefix, notice.text)
            if notice.is_warning:
                run.workers.record_warning(connection, notice.text)
        for player in report.logs.keys() & connection.awaited_logs.keys():
            connection.awaited_logs.pop(player).set_result(report.logs[player])
        if report.pulse is not None:
            run.workers.record_pulse(connection, report.pulse)
        connection.has_said_farewell |= report.farewell is not None
        if report.behaviors:
            run.workers.record_player(connection)
            await self._controller.add_behaviors(report.behaviors, is_essential=hello.is_essential)
            run.curriculum.warn_of_absent_behaviors(trainers.keys())
        if report.brains:  # Before the first weights, with which the worker starts to act.
            run.league.add_teams(connection, report.brains)
        for spec in report.behaviors:
            if spec.name in trainers:
                trainers[spec.name].subscribe(connection)
        for delivery in report.deliveries:
            if delivery.episodes:
                run.curriculum.note_endings(delivery.behavior)
        for trainer in trainers.values() if report.stats else ():
            trainer.record_scene_stats(report.stats, report.stats_lesson)
        # Opponents first, so that in lockstep their swaps come before the acknowledgement.
        for delivery in sorted(report.deliveries, key=lambda each: each.fragment is not None):
            if delivery.behavior in trainers:
                trainers[delivery.behavior].deliver(connection, delivery)
        if report.deliveries:
            self._controller.record_activity([each.behavior for each in report.deliveries])
        for trainer in trainers.values() if report.wants_checkpoint else ():
            trainer.saver.schedule.request()
        is_last = hello.is_essential and len(run.workers) == 1 and not run.stays_open
        if report.farewell and report.farewell.error:
            self._on_worker_failure(connection, CorralError(report.farewell.error))
        elif report.farewell and is_last:
            self.outcome.end("players_left")
            self._controller.stop()

    def _on_worker_failure(self, connection: Connection, error: CorralError) -> None:
        self._run.workers.record_failure(connection.hello, str(error))
        if not connection.hello.is_essential:
            log.warning("%s cannot go on: %s", connection.hello.name, error)
            return
        self._controller.stop()
        if self._run.stays_open and isinstance(error, SceneChangedError):
            self.outcome.end("scene_changed")
        else:
            self.outcome.fail(CorralError(str(error)))

    def _stats(self, cursor: int | None = None) -> RunStats:
        run = self._run
        trainers = self._controller.trainers
        history, cursor = run.history.since(cursor)
        updating = max((each.update_time.share() for each in trainers.values()), default=0.0)
        overridden = {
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
            cursor=cursor,
            time=find_bottleneck(run.workers.times(), updating, lockstep=run.lockstep),
            parameters=dict(run.curriculum.overrides) | overridden,
            current_lessons=run.curriculum.describe(),
            troubles=run.workers.troubles(),
        )

    def _state(self) -> str:
        if self._run.is_stopping:
            return "stopping"
        if self._run.workers.is_paused:
            return "paused"
        if not (self._controller.trainers and self._run.workers.has_player):
            return "waiting"
        return "inference" if self._run.options.inference else "training"

    def _connected(self) -> dict[str, Trainer]:
        if not self._controller.trainers:
            raise CorralError("No agent has connected yet, so there is no policy.")
        return dict(self._controller.trainers)

    @_on_coordinator
    async def _checkpoints_by_model_name(self, best: bool) -> dict[str, Checkpoint]:
        by_name = {
            self._run.folder.model(name, best=best).name: checkpoint
            for name, trainer in self._connected().items()
            if (checkpoint := trainer.levels.best if best else trainer.checkpoint())
        }
        if not by_name:
            raise CorralError("There is no best model yet. Its first episodes have not all ended.")
        return by_name

    @_on_coordinator
    async def _newest_fragments(self) -> list[tuple[BehaviorSpec, Fragment]]:
        trainers = self._controller.trainers.values()
        return [(t.spec, t.newest_fragment) for t in trainers if t.newest_fragment is not None]

    async def _maintain_folder(self) -> None:
        while True:
            await asyncio.sleep(_FOLDER_CHECK_S)
            # Shielded, because a deletion is detected only once.
            await asyncio.shield(self._restore_deleted_files())
            if self._run.is_status_stale:
                await self._write_status()

    async def _restore_deleted_files(self) -> None:
        run = self._run
        await run.storage_thread.run(run.storage.restore_deleted_files)
        trainers = self._controller.all_trainers() if self._controller.trainers else []
        for trainer in await run.storage_thread.run(_with_deleted_checkpoint, trainers):
            trainer.save_again()

    async def _write_status(self) -> None:
        run = self._run
        trainers = self._controller.trainers
        run.is_status_stale = False
        if run.options.inference or not (trainers or run.start.checkpoints):
            return
        stats = self._stats()
        if not trainers:  # The stored configuration is still in place, so its lesson numbers stay.
            lessons = dict(run.start.curriculum.lessons)
            stats = replace(stats, lessons=lessons, current_lessons={})
        update_s = {name: trainer.update_time.total_s for name, trainer in trainers.items()}
        reason = self.outcome.reason if self._is_saved.is_set() else None
        status = RunStatus(
            stats,
            update_s,
            reason,
            self.outcome.error,
            self._controller.absent,
            dict(run.workers.builds),
        )
        await run.storage_thread.run(run.storage.write_status, status)


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


def _with_deleted_checkpoint(trainers: Sequence[Trainer]) -> list[Trainer]:
    return [trainer for trainer in trainers if trainer.saver.manager.detect_deletion()]
