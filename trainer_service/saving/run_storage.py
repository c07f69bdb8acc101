"""The files of a whole run: its configuration, its statistics and its status."""

import logging
import os
from collections import deque
from collections.abc import Mapping, Sequence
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
from trainer_service.saving.status_files import RunStatus, StatusFiles
from trainer_service.stats.csv_writer import CsvWriter
from trainer_service.stats.history import MAX_SUMMARIES
from trainer_service.stats.tensorboard import SummaryDetails, TensorBoardWriter
from trainer_service.stats.writer import GuardedWriter

log = logging.getLogger(__name__)


class RunStorage:
    """Writes all of the run's folder but checkpoints and models, on the storage thread."""

    def __init__(
        self, folder: RunFolder, settings: RunSettings, history: Sequence[Summary], command: bytes
    ) -> None:
        self._folder = folder
        self._settings = settings
        self._command = command
        self._options = options = settings.checkpoint_settings
        self._status = StatusFiles(folder, settings.env_settings.seed, resume=options.resume)
        self._curves = CsvWriter(folder.curves, folder.stats_csv, lambda: self._summaries)
        self._csv = GuardedWriter(self._curves)
        self._tensorboard = GuardedWriter(events := TensorBoardWriter(folder.behavior))
        self._write_images = events.write_images
        # Watching a stored run play must not add to its curves.
        self._is_read_only = options.inference and options.resume
        self._summaries = deque(history, MAX_SUMMARIES)  # to write again if the files are deleted
        self._has_begun = self._had_events = False
        self._warnings = Throttle()

    def drop_rows_after(self, checkpoints: Mapping[str, Checkpoint]) -> None:
        """Remove the CSV rows that a killed run wrote after the checkpoints it resumes from."""
        steps = {name: each.metadata.step for name, each in checkpoints.items()}
        for name in self._folder.stems:
            if not find_checkpoints(self._folder.behavior(name)):
                steps[name] = 0
        if steps:
            self._curves.drop_rows_after(steps)

    def begin_behavior(self, name: str, step: int, settings_yaml: str) -> None:
        """Start a behaviour's statistics. The first behaviour also starts or replaces the run."""
        if self._is_read_only:
            return
        if not self._has_begun:
            self._folder.begin(self._settings)
            self._has_begun = True
            self._write_command()
        self._tensorboard.begin(name, step, settings_yaml)
        self._csv.begin(name, step, settings_yaml)

    def write_summary(
        self, summary: Summary, samples: Mapping[str, Sequence[float]], details: SummaryDetails
    ) -> None:
        if not self._is_read_only:
            self._restore_deleted_events()
            self._summaries.append(summary)
            detailed = replace(summary, scalars={**details.scalars, **summary.scalars})
            self._tensorboard.write(detailed, samples)
            self._csv.write(detailed, samples)
            if details.images:
                self._write_images(summary, details.images)

    def write_status(self, status: RunStatus) -> None:
        try:
            if self._folder.lease.is_ours():
                self._status.write(status)
        except OSError as error:
            log.warning("Cannot write the run's status: %s.", error)

    def restore_deleted_files(self) -> None:
        """Put back the lease, the configuration and the statistics.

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
            if self._has_begun and not self._options.inference:
                self._restore_deleted_events()
                if not (folder.curves.exists() and folder.stats_csv.exists()):
                    self._curves.flush()
                if not folder.configuration.exists():
                    folder.write_configuration(self._settings)
                    self._write_command()
        except LeaseHeldError:
            message = f"Another learner has taken the run over, in {folder.path}."
            raise CorralError(message) from None
        except OSError as error:
            if self._warnings.is_due():
                log.warning("Cannot restore %s: %s.", folder.path, error.strerror)

    def close(self) -> None:
        self._tensorboard.close()
        self._csv.close()

    def _write_command(self) -> None:
        try:
            if self._command and not self._options.inference:
                write_atomically(self._folder.command, self._command)
        except OSError as error:
            log.warning("Cannot keep the flags for a resume: %s.", error)

    def _restore_deleted_events(self) -> None:
        had_events = self._had_events
        self._had_events = os.path.lexists(self._folder.stats_csv)
        if had_events and not (self._had_events or os.path.lexists(self._folder.configuration)):
            for summary in self._summaries:
                self._tensorboard.write(summary, {})
