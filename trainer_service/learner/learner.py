"""A whole run: its workers, its curriculum, and a trainer for each behaviour."""

import io
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from trainer_service.config.overrides import LIVE_SETTINGS
from trainer_service.config.parsing.merging import list_changes
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.file_transfer import FileChunk, chunk_file, chunk_folder
from trainer_service.core.logs import Throttle
from trainer_service.core.protocol import Farewell, LearnerMessage, Report
from trainer_service.core.run_stats import RunStats, as_ended
from trainer_service.core.seeds import derive_seed
from trainer_service.learner.context import RunContext
from trainer_service.learner.controller import Trainers
from trainer_service.learner.curriculum import Curriculum
from trainer_service.learner.ingest.connection import Connection
from trainer_service.learner.ingest.worker_registry import WorkerRegistry
from trainer_service.learner.live_settings import Answer, set_value
from trainer_service.learner.self_play.league import League
from trainer_service.stats.csv_writer import CsvWriter
from trainer_service.stats.guarded import GuardedWriter, load_writers
from trainer_service.stats.history import History
from trainer_service.stats.tensorboard import TensorBoardWriter
from trainer_service.stats.time_use import find_bottleneck
from trainer_service.stats.writer import StatsWriter
from trainer_service.storage.checkpoint import Checkpoint
from trainer_service.storage.lease import LeaseHeldError
from trainer_service.storage.metadata import CurriculumState, find_checkpoints
from trainer_service.storage.mlagents.runs import read_lessons
from trainer_service.storage.restore import read_resume_points
from trainer_service.storage.run_folder import RunFolder
from trainer_service.storage.status_files import StatusFiles, StopReason

log = logging.getLogger(__name__)


class Learner:
    """Answers the workers from their streams' threads, and the Control service from its own.

    Attributes:
        is_over: Set when every behaviour has finished, a stop was asked for, or something has
            failed. The owner should then call `close`.
        error: What failed first, if anything.
        roster: The workers.
        curriculum: The environment parameters.
        history: The recent summaries.
    """

    def __init__(
        self,
        settings: RunSettings,
        folder: RunFolder,
        device: torch.device,
        *,
        lockstep: bool = False,
        writers: Sequence[StatsWriter] = (),
    ) -> None:
        """Get ready for the first worker.

        Args:
            settings: The run's.
            folder: The run's, which must have been claimed.
            device: Where to train.
            lockstep: Hold the workers still during updates (`--policy-lag 0`).
            writers: Where summaries go, besides the folder, the history and the plugins.
            threads: With them, torch's pool grows while the workers stand still.

        Raises:
            CorralError: The run cannot be resumed.
        """
        self.is_over = threading.Event()
        self.error: Exception | None = None
        self._ending: StopReason | None = None
        self._settings = settings
        self._options = options = settings.checkpoint_settings
        self._folder, seed = folder, settings.env_settings.seed
        self.roster = WorkerRegistry(options.run_id, seed, settings.engine, lockstep=lockstep)
        resumed = read_resume_points(folder, settings) if options.resume else []
        newest = resumed[-1].metadata if resumed else None
        self._began_s = time.monotonic() - (newest.elapsed_s if newest else 0.0)

        self._is_saved = threading.Event()

        self.history = History(summary for checkpoint in resumed for summary in checkpoint.history)
        self._status = StatusFiles(folder, seed, resume=options.resume)
        foreign_lessons = read_lessons(folder.path) if options.resume else {}
        self.curriculum = Curriculum(
            settings.environment_parameters,
            seed,
            newest.curriculum if newest else CurriculumState(lessons=foreign_lessons),
            lambda lesson: self.roster.announce(LearnerMessage(lesson=lesson)),
        )
        self.roster.announce(LearnerMessage(lesson=self.curriculum.current))
        turns = [c.metadata.self_play for c in resumed if c.metadata.self_play]
        self._league = League(
            derive_seed(seed, "league"), turns[-1].learning_team if turns else None
        )
        own, plugins = [self.history, self.curriculum, *writers], []
        self._table, self._files = CsvWriter(folder.table), list[StatsWriter]()
        if not (options.inference and options.resume):  # That would mix into the run's curves.
            self._files = [
                GuardedWriter(TensorBoardWriter(folder.behavior)),
                GuardedWriter(self._table),
            ]
            plugins = load_writers(settings.stats_writers, folder.path)
        self._spare_folder: RunFolder | None = None
        self._making_spare, self._loss_warnings = threading.Lock(), Throttle()
        self._context = RunContext(
            settings,
            device,
            lockstep,
            self.curriculum,
            self._league,
            self.history,
            [*map(GuardedWriter, own), *self._files, *plugins],
            self._elapsed_s,
            folder,
            self._get_spare_folder,
            self._write_status,
        )
        self._trainers = Trainers(
            self._context, resumed, on_failure=self.fail, on_finish=self._finish
        )
        if newest is not None:
            self._report_resumed_parameters(newest.curriculum)
        # The stored configuration stays until a behaviour appears, and so must its lesson numbers.
        self._stored_lessons = dict(newest.curriculum.lessons) if newest else None
        if options.resume and not options.inference:
            self._follow_checkpoints(resumed)

    def receive(self, connection: Connection, report: Report) -> None:
        """Act on a worker's report. This never waits for an update.

        Args:
            connection: From the roster.
            report: The next message of its stream.

        Raises:
            ProtocolError: The worker's behaviours do not fit the run.
        """
        speaker = "" if connection.hello.is_essential else f"{connection.hello.name}: "
        for notice in report.notices:
            log.log(notice.level, "%s%s", speaker, notice.text)
        if report.pulse is not None:
            self.roster.note_pulse(connection, report.pulse)
        if report.behaviors:
            self._trainers.enrol(report.behaviors, is_essential=connection.hello.is_essential)
            self.curriculum.warn_of_absent_behaviors(self._trainers.keys())
        if report.brains:  # Before the first weights, with which the worker starts to act.
            self._league.meet(connection, report.brains)
        trainers = self._trainers
        for spec in report.behaviors:
            if spec.name in trainers:
                trainers[spec.name].intake.subscribe(connection)
        for trainer in trainers.values():
            trainer.add_player_stats(report.stats, report.stats_lesson)
        # Opponents first, so that in lockstep their swaps come before the acknowledgement.
        for delivery in sorted(report.deliveries, key=lambda each: each.fragment is not None):
            if delivery.behavior in trainers:
                trainers[delivery.behavior].deliver(connection, delivery)
        if report.deliveries:
            trainers.note_activity([delivery.behavior for delivery in report.deliveries])
        for trainer in trainers.values() if report.wants_checkpoint else ():
            trainer.saver.schedule.request()
        if report.farewell is not None:
            self._hear_farewell(connection, report.farewell)

    def leave(self, connection: Connection) -> None:
        """Forget a worker.

        Args:
            connection: One whose stream has ended, for whatever reason.
        """
        self.roster.leave(connection)
        self._league.leave(connection)
        for trainer in self._trainers.values():
            trainer.intake.unsubscribe(connection)

    def lose(self, connection: Connection, reason: str) -> None:
        """Learn that a worker has failed or been refused. The run goes on if it can do without.

        Args:
            connection: The worker's.
            reason: What went wrong.
        """
        if connection.hello.is_essential:
            self._trainers.stop()
            self.fail(CorralError(reason))
        else:
            log.warning("%s cannot go on: %s", connection.hello.name, reason)

    def fail(self, error: Exception) -> None:
        """End the run.

        Args:
            error: Why. Only the first is kept, since the others usually follow from it.
        """
        self.error = self.error or error
        self.is_over.set()

    def end(self, ending: StopReason) -> None:
        """End the run in good order.

        Args:
            ending: Why. Only the first is kept.
        """
        self._ending = self._ending or ending
        self.is_over.set()

    def stats(self, cursor: int | None = None) -> RunStats:
        """Say how the run stands.

        Args:
            cursor: Include the summaries written since then.
        """
        trainers, (history, cursor) = self._trainers, self.history.since(cursor)
        updating = max((trainer.updates.share() for trainer in trainers.values()), default=0.0)
        settings = {
            f"behaviors.{name}.{LIVE_SETTINGS[key]}": value
            for name, trainer in trainers.items()
            for key, value in trainer.overrides.items()
        }
        return RunStats(
            run_id=self._options.run_id,
            state=self._state(),
            elapsed_s=self._elapsed_s(),
            workers=len(self.roster),
            behaviors={name: trainer.stats() for name, trainer in trainers.items()},
            lessons=dict(self.curriculum.lessons),
            history=history,
            cursor=cursor,
            time=find_bottleneck(self.roster.times(), updating, lockstep=self._context.lockstep),
            parameters=dict(self.curriculum.overrides) | settings,
            current_lessons=self.curriculum.describe(),
        )

    def last_stats(self) -> RunStats:
        """Say how the run has ended."""
        return as_ended(self.stats(), self._ending)

    def set(self, name: str, value: float | None) -> Answer:
        """Change a scene's parameter or a live setting.

        Args:
            name: As the user gave it.
            value: None goes back to the configuration.

        Raises:
            CorralError: It cannot be changed so.
        """
        return set_value(name, value, self.curriculum, self._trainers)

    def keep_folder(self) -> None:
        """Put back what has been deleted from the run's folder.

        Raises:
            CorralError: Another learner has the folder now.
        """
        folder = self._folder
        try:
            was_deleted = folder.lease.renew_if_deleted()
            if not folder.lease.is_ours():
                raise LeaseHeldError
            if was_deleted:
                log.warning("%s was deleted. The run puts back what it still has.", folder.path)
            if self._trainers and not self._options.inference:
                if not folder.configuration.exists():
                    folder.write_configuration(self._settings)
                    self._replay_history()
                for trainer in self._trainers.with_awaited.values():
                    trainer.saver.replace_if_deleted()
        except LeaseHeldError:
            raise CorralError(
                f"Another learner has taken the run over, in {folder.path}."
            ) from None
        except OSError as error:
            if self._loss_warnings.is_due():
                log.warning("Cannot restore %s: %s.", folder.path, error.strerror)

    def set_paused(self, paused: bool) -> None:
        """Hold every player still, or let them go on.

        Args:
            paused: Which.
        """
        if paused != self.roster.is_paused:
            log.info("Paused." if paused else "Resumed.")
        self.roster.announce(LearnerMessage(paused=paused))

    def checkpoint(self) -> dict[str, int]:
        """Save every behaviour, and return their steps.

        Raises:
            CorralError: There is nothing to save, or it could not be written.
        """
        if self._options.inference:
            raise CorralError("A run under --inference saves nothing.")
        return {name: trainer.saver.save() for name, trainer in self._known_trainers().items()}

    def download(self, *, whole_run: bool) -> Iterator[FileChunk]:
        """Yield results for another machine.

        Args:
            whole_run: The folder as it is, instead of a model of each behaviour's present weights.

        Raises:
            CorralError: There is no model yet.
        """
        if whole_run:
            yield from chunk_folder(self._folder.path)
            return
        for name, trainer in self._known_trainers().items():
            yield from chunk_file(self._folder.model(name).name, io.BytesIO(trainer.export()))

    def stop(self) -> dict[str, int]:
        """Have the owner end the run, wait until it is saved, and return each behaviour's step.

        Raises:
            CorralError: The run has failed, perhaps in that very save.
        """
        log.info("Asked to stop. Saving, then stopping.")
        self.end("stop_request")
        self._is_saved.wait()
        if self.error is not None:
            raise CorralError(f"The run ended with an error: {self.error}")
        return {name: trainer.stats().step for name, trainer in self._trainers.items()}

    def close(self) -> None:
        """Save and export every behaviour, and only then send the workers home."""
        self.end("stop_request")
        self._trainers.stop()
        with suppress(CorralError):  # The saves will say so.
            self.keep_folder()
        self._trainers.save_and_close()
        self._is_saved.set()
        self.roster.dismiss()
        self._write_status(self._ending)
        for writer in self._context.writers:
            writer.close()

    def _state(self) -> str:
        if self._trainers.is_stopping:
            return "stopping"
        if self.roster.is_paused:
            return "paused"
        if not (self._trainers and self.roster):
            return "waiting"
        return "inference" if self._options.inference else "training"

    def _known_trainers(self) -> Trainers:
        if not self._trainers:
            raise CorralError("No agent has connected yet, so there is no policy.")
        return self._trainers

    def _finish(self) -> None:
        has_reached = any(trainer.stats().reached_target for trainer in self._trainers.values())
        self.end("target_reward" if has_reached else "max_steps")

    def _follow_checkpoints(self, resumed: Sequence[Checkpoint]) -> None:
        """Bring the files that are derived from checkpoints into line with them."""
        steps = {each.metadata.spec.name: each.metadata.step for each in resumed}
        for name in self._folder.stems.copy():
            if name in steps or not find_checkpoints(self._folder.behavior(name)):
                self._table.begin(name, steps.get(name, 0), "")
        for trainer in self._trainers.with_awaited.values():
            trainer.saver.try_to(trainer.saver.save_models, "It will be tried again.")
        self._write_status()

    def _replay_history(self) -> None:
        if not self._folder.table.exists():
            for summary in self.history.since(0)[0]:
                for writer in self._files:
                    writer.write(summary, {})

    def _get_spare_folder(self) -> RunFolder:
        with self._making_spare:
            if self._spare_folder is None:
                self._spare_folder = self._folder.make_spare()
            self._spare_folder.write_configuration(self._settings)
            return self._spare_folder

    def _report_resumed_parameters(self, before: CurriculumState) -> None:
        now = self.curriculum.state()
        if changes := "; ".join(list_changes(before.settings, now.settings)):
            log.info("Changed in the environment parameters: %s.", changes)
        for name, value in now.overrides.items():
            log.info("Parameter %r is still set to %g.", name, value)

    def _hear_farewell(self, connection: Connection, farewell: Farewell) -> None:
        if farewell.error:
            self.lose(connection, farewell.error)
        elif connection.hello.is_essential and len(self.roster) == 1:
            self.end("players_left")
            self._trainers.stop()

    def _write_status(self, ending: StopReason | None = None) -> None:
        has_results = self._trainers or self._stored_lessons is not None
        if has_results and not self._options.inference and self._folder.lease.is_ours():
            stats = self.stats()
            if not self._trainers:
                stats = replace(stats, lessons=self._stored_lessons or {}, current_lessons={})
            update_s = {name: trainer.updates.total_s for name, trainer in self._trainers.items()}
            try:
                self._status.write(stats, update_s, ending, self.error, self._trainers.absent)
            except OSError as error:
                log.warning("Cannot write the run's status: %s.", error)

    def _elapsed_s(self) -> float:
        return time.monotonic() - self._began_s
