"""Reading each worker's reports, and passing every part to the object that it concerns."""

import asyncio
import logging

from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.core.protocol import Farewell, Hello, LearnerMessage, Report
from trainer_service.learner.context import RunContext
from trainer_service.learner.controller import SceneChangedError, TrainerController
from trainer_service.learner.ingest.connection import Connection

log = logging.getLogger(__name__)

_WORKER_EXIT_TIMEOUT_S = 15.0
_LOG_TIMEOUT_S = 5.0


class ReportRouter:
    """Keeps a task for each connected worker, which handles that worker's reports in order."""

    def __init__(self, run: RunContext, controller: TrainerController) -> None:
        self._run = run
        self._controller = controller
        self._tasks: dict[asyncio.Task[None], Connection] = {}

    def add_worker(self, hello: Hello) -> Connection:
        """Welcome a worker, or raise `ProtocolError` if it is refused."""
        connection = self._run.workers.join(hello)
        task = self._run.start_task(self._serve_worker(connection))
        self._tasks[task] = connection
        task.add_done_callback(self._tasks.pop)
        return connection

    async def dismiss_workers(self, *, only_essential: bool) -> None:
        """Tell workers to exit, and wait a while for their last reports."""
        self._run.workers.dismiss(only_essential=only_essential)
        leaving = [
            task
            for task, connection in self._tasks.items()
            if connection.hello.is_essential or not only_essential
        ]
        if leaving:
            await asyncio.wait(leaving, timeout=_WORKER_EXIT_TIMEOUT_S)

    async def request_player_log(self, worker: str, player: int) -> str:
        """Ask a worker for the end of a player's logs, or raise `CorralError`."""
        if error := self._run.workers.failure_of(worker):
            return error
        connection = self._run.workers.find(worker)[-1]
        if player not in connection.hello.players:
            raise CorralError(f"{worker} has no player {player}.")
        answer = connection.awaited_logs.setdefault(player, asyncio.Future())
        connection.send(LearnerMessage(log_requests=frozenset([player])))
        await asyncio.wait([answer], timeout=_LOG_TIMEOUT_S)
        if not answer.done():
            raise CorralError(f"{worker} has not answered in {_LOG_TIMEOUT_S:g} s.")
        return answer.result()

    async def _serve_worker(self, connection: Connection) -> None:
        run = self._run
        refusal = await self._read_reports(connection)
        if refusal is not None:
            self._on_worker_failure(connection, refusal)
        connection.close(refusal)
        run.workers.leave(connection)
        run.league.remove_worker(connection)
        for trainer in self._controller.trainers.values():
            trainer.unsubscribe(connection)

    async def _read_reports(self, connection: Connection) -> ProtocolError | None:
        """Handle reports until the stream ends, and return any reason to refuse the worker."""
        while True:
            report = await connection.inbox.get()
            if not isinstance(report, Report):
                return report
            try:
                await self._handle_report(connection, report)
            except ProtocolError as error:
                return error
            except Exception as error:  # The worker stays, to be stopped once the run is saved.
                self._run.outcome.fail(error)

    async def _handle_report(self, connection: Connection, report: Report) -> None:
        await self._run.wait_for_slow_disk()
        if self._run.workers.was_removed(connection):
            return
        self._record_worker_state(connection, report)
        await self._add_behaviors(connection, report)
        self._deliver(connection, report)
        if report.wants_checkpoint:
            for trainer in self._controller.trainers.values():
                trainer.saver.schedule.request()
        if report.farewell is not None:
            self._on_farewell(connection, report.farewell)

    def _record_worker_state(self, connection: Connection, report: Report) -> None:
        workers = self._run.workers
        prefix = "" if connection.hello.is_essential else f"{connection.hello.name}: "
        for notice in report.notices:
            log.log(notice.level, "%s%s", prefix, notice.text)
            if notice.is_warning:
                workers.record_warning(connection, notice.text)
        for player in report.logs.keys() & connection.awaited_logs.keys():
            connection.awaited_logs.pop(player).set_result(report.logs[player])
        if report.pulse is not None:
            workers.record_pulse(connection, report.pulse)
        if report.farewell is not None:
            connection.has_said_farewell = True

    async def _add_behaviors(self, connection: Connection, report: Report) -> None:
        run = self._run
        trainers = self._controller.trainers
        if report.behaviors:
            run.workers.record_player(connection)
            is_essential = connection.hello.is_essential
            await self._controller.add_behaviors(report.behaviors, is_essential=is_essential)
            run.curriculum.warn_of_absent_behaviors(trainers.keys())
        # The lineup must come before the first weights, with which the worker starts to act.
        if report.brains:
            run.league.add_teams(connection, report.brains)
        for spec in report.behaviors:
            if spec.name in trainers:
                trainers[spec.name].subscribe(connection)

    def _deliver(self, connection: Connection, report: Report) -> None:
        trainers = self._controller.trainers
        for delivery in report.deliveries:
            if delivery.episodes:
                self._run.curriculum.note_endings(delivery.behavior)
        if report.stats:
            for trainer in trainers.values():
                trainer.record_scene_stats(report.stats, report.stats_lesson)
        # Opponents first, so that in lockstep their swaps come before the acknowledgement.
        for delivery in sorted(report.deliveries, key=lambda each: each.fragment is not None):
            if delivery.behavior in trainers:
                trainers[delivery.behavior].deliver(connection, delivery)
        if report.deliveries:
            self._controller.record_activity([each.behavior for each in report.deliveries])

    def _on_farewell(self, connection: Connection, farewell: Farewell) -> None:
        run = self._run
        is_last = connection.hello.is_essential and len(run.workers) == 1
        if farewell.error:
            self._on_worker_failure(connection, CorralError(farewell.error))
        elif is_last and not run.stays_open:
            run.outcome.end("players_left")
            self._controller.stop()

    def _on_worker_failure(self, connection: Connection, error: CorralError) -> None:
        run = self._run
        run.workers.record_failure(connection.hello, str(error))
        if not connection.hello.is_essential:
            log.warning("%s cannot go on: %s", connection.hello.name, error)
            return
        self._controller.stop()
        if run.stays_open and isinstance(error, SceneChangedError):
            run.outcome.end("scene_changed")
        else:
            run.outcome.fail(CorralError(str(error)))
