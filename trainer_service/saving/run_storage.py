"""The files of a whole run: its configuration, its statistics and its status."""

import logging
import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.output.files import write_atomically
from trainer_service.core.output.logs import Throttle
from trainer_service.core.stats.run_stats import Summary
from trainer_service.runs.checkpoint import Checkpoint
from trainer_service.runs.lease import LeaseHeldError
from trainer_service.runs.metadata import find_checkpoints
from trainer_service.runs.run_folder import RunFolder
from trainer_service.saving.status_files import StatusFiles, StatusSnapshot
from trainer_service.stats.csv_writer import CsvWriter
from trainer_service.stats.history import MAX_SUMMARIES
from trainer_service.stats.tensorboard import SummaryDetails, TensorBoardWriter
from trainer_service.stats.writer import GuardedWriter

log = logging.getLogger(__name__)


class RunStorage:
    """Writes the run's files other than checkpoints and models, on the storage thread.

    The folder may be deleted during the run, and another run may then claim the same path. So every
    write begins with `reclaim_folder`.
    """

    def __init__(
        self,
        folder: RunFolder,
        settings: RunSettings,
        history: Sequence[Summary],
        command: bytes,
        on_takeover: Callable[[CorralError], None],
    ) -> None:
        """Set up the writers without touching any file.

        Args:
            history: The summaries from before a resume.
            command: A record of the user's flags, to be kept for a resume.
            on_takeover: Called with an error if another learner has claimed the folder.
        """
        checkpoint_settings = settings.checkpoint_settings
        self._folder = folder
        self._settings = settings
        self._checkpoint_settings = checkpoint_settings
        self._command = command
        self._on_takeover = on_takeover
        self._status = StatusFiles(
            folder, settings.env_settings.seed, resume=checkpoint_settings.resume
        )
        self._unguarded_csv = CsvWriter(folder.curves, folder.stats_csv, lambda: self._summaries)
        self._unguarded_tensorboard = TensorBoardWriter(folder.behavior)
        self._csv = GuardedWriter(self._unguarded_csv)
        self._tensorboard = GuardedWriter(self._unguarded_tensorboard)
        # `--inference --resume` only plays a stored run, so it must not add to the run's curves.
        self._is_read_only = checkpoint_settings.inference and checkpoint_settings.resume
        self._summaries = deque(history, maxlen=MAX_SUMMARIES)  # to restore deleted files
        self._has_begun = False
        self._had_stats_csv = False
        self._warnings = Throttle()

    def drop_rows_after(self, checkpoints: Mapping[str, Checkpoint]) -> None:
        """Remove the CSV rows that a killed run wrote after the checkpoints it resumes from."""
        steps = {name: each.metadata.step for name, each in checkpoints.items()}
        for name in self._folder.stems:
            if not find_checkpoints(self._folder.behavior(name)):
                steps[name] = 0
        if steps and self.reclaim_folder():
            self._unguarded_csv.drop_rows_after(steps)

    def begin_behavior(self, name: str, step: int, settings_yaml: str) -> None:
        """Start a behaviour's statistics. The first call also sets up the run's folder."""
        if self._is_read_only or not self.reclaim_folder():
            return
        if not self._has_begun:
            self._folder.begin(self._settings)
            self._has_begun = True
            self._write_command()
        self._tensorboard.begin(name, step, settings_yaml)
        self._csv.begin(name, step, settings_yaml)
        self._had_stats_csv = os.path.lexists(self._folder.stats_csv)

    def write_summary(
        self, summary: Summary, samples: Mapping[str, Sequence[float]], details: SummaryDetails
    ) -> None:
        if not self.reclaim_folder() or self._is_read_only:
            return
        self._summaries.append(summary)
        detailed = replace(summary, scalars={**details.scalars, **summary.scalars})
        self._tensorboard.write(detailed, samples)
        self._csv.write(detailed, samples)
        if details.images:
            self._unguarded_tensorboard.write_images(summary, details.images)

    def write_status(self, snapshot: StatusSnapshot) -> None:
        try:
            if self.reclaim_folder():
                self._status.write(snapshot)
        except OSError as error:
            log.warning("Cannot write the run's status: %s.", error)

    def reclaim_folder(self) -> bool:
        """Put back any deleted lease, address, configuration and statistics.

        Returns:
            False if another learner has the folder now, so that nothing may be written to it.
        """
        folder = self._folder
        try:
            if folder.lease.renew_if_deleted():
                log.warning("%s was deleted. The run puts back what it still has.", folder.path)
            if not folder.lease.is_ours():
                raise LeaseHeldError
            folder.restore_address()
            if self._has_begun:
                self._restore_deleted_files()
        except LeaseHeldError:
            message = f"Another learner has taken the run over, in {folder.path}."
            self._on_takeover(CorralError(message))
            return False
        except OSError as error:
            if self._warnings.is_due():
                log.warning("Cannot restore %s: %s.", folder.path, error.strerror)
        return True

    def close(self) -> None:
        if self.reclaim_folder():
            self._tensorboard.close()
            self._csv.close()

    def _write_command(self) -> None:
        try:
            if self._command and not self._checkpoint_settings.inference:
                write_atomically(self._folder.command, self._command)
        except OSError as error:
            log.warning("Cannot keep the flags for a resume: %s.", error)

    def _restore_deleted_files(self) -> None:
        folder = self._folder
        has_stats_csv = os.path.lexists(folder.stats_csv)
        has_configuration = os.path.lexists(folder.configuration)
        # Rewrite TensorBoard's events only if the whole folder was emptied, or they would repeat.
        if self._had_stats_csv and not (has_stats_csv or has_configuration):
            for summary in self._summaries:
                self._tensorboard.write(summary, {})
        if not (has_stats_csv and folder.curves.exists()):
            self._unguarded_csv.flush()
            self._had_stats_csv = os.path.lexists(folder.stats_csv)
        if not (has_configuration or self._checkpoint_settings.inference):
            folder.write_configuration(self._settings)
            self._write_command()
