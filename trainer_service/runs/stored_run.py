"""`StoredRun`, which answers every question about what a run's folder holds.

Code that only reads runs imports this module, and no other module of the package. The longer
answers are worked out in `reading/`.
"""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Self

from trainer_service.config.loading import load_configuration
from trainer_service.config.parameters import LessonSettings
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.stats.run_stats import RunStats, Summary
from trainer_service.runs import file_names, mlagents
from trainer_service.runs.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from trainer_service.runs.file_names import (
    EVENTS,
    behavior_name,
    behavior_of_file,
    newer_model,
    written_by_trainer,
)
from trainer_service.runs.metadata import (
    SUFFIX,
    CheckpointMetadata,
    CurriculumState,
    find_checkpoints,
    read_metadata,
)
from trainer_service.runs.reading import files
from trainer_service.runs.reading.checkpoints import StoredCheckpoints
from trainer_service.runs.reading.discovery import find_runs
from trainer_service.runs.reading.settings import CheckedSettings, check_settings, resume_command
from trainer_service.runs.reading.status import (
    STATS_DAMAGE,
    RunStatus,
    read_last_stats,
    read_saved_status,
    read_seeds,
    recover_status,
)
from trainer_service.runs.run_folder import RunFolder
from trainer_service.runs.skill_levels import SkillLevels, skill_shares

__all__ = [
    "EVENTS",
    "SUFFIX",
    "CheckedSettings",
    "Checkpoint",
    "RunStatus",
    "StoredRun",
    "behavior_name",
    "behavior_of_file",
    "find_runs",
    "newer_model",
    "read_checkpoint",
    "skill_shares",
    "write_checkpoint",
    "written_by_trainer",
]


class StoredRun:
    """A run of corral or of ML-Agents, live or ended. Only a new instance sees new behaviours.

    Attributes:
        path: As it was given, so that the paths derived from it suit messages.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._folder = RunFolder.at(path)

    @classmethod
    def named(cls, results_dir: Path, run_id: str) -> Self:
        """Name a run, which need not exist, or raise `CorralError` if the id is not valid."""
        return cls(RunFolder(results_dir, run_id).path)

    @classmethod
    def containing(cls, path: Path) -> Self | None:
        """Return the run in which a model, a checkpoint or a behaviour's folder lies, if any."""
        for parent in path.absolute().parents[:2]:
            if not parent.name:
                break
            run = cls(parent)
            inner = path.absolute().relative_to(parent).parts[0]
            if not (run.has_settings or find_checkpoints(parent / inner)):
                continue  # The folder is not listed, since it might be a whole disk's root.
            if any(inner in file_names.files_of(stem) for stem in run._stems.values()):
                return run
        return None

    @property
    def name(self) -> str:
        """The last part of the run id."""
        return self._folder.path.name

    @property
    def behaviors(self) -> list[str]:
        """The names of the behaviours that have files."""
        return list(self._stems)

    def behavior_of_folder(self, folder: Path) -> str:
        return next(name for name, stem in self._stems.items() if stem == folder.name)

    # Settings

    @property
    def has_settings(self) -> bool:
        return self._folder.configuration.exists()

    def settings(self) -> RunSettings:
        """Read the settings, leaving the plugins' settings unread, or raise `CorralError`."""
        if not self.has_settings:
            name = self._folder.configuration.name
            raise CorralError(f"{self.path} is not a run: it has no {name}.")
        return load_configuration(self._folder.configuration).settings

    def seeds(self) -> list[int]:
        """List the seeds of the start and of each resume that changed it, if they are recorded."""
        return read_seeds(self._folder)

    def resume_command(self, settings: RunSettings) -> str:
        """Return a command that continues the run from any working folder."""
        return resume_command(self._folder, settings, has_own_flags=self.command() is not None)

    def check_settings(self) -> CheckedSettings:
        """Read the settings, or say what is wrong with their file. This never raises."""
        if self.has_settings or self._has_stats():
            return check_settings(self._folder)
        return CheckedSettings()

    def settings_time(self) -> float | None:
        """Return when the settings were written, if they were, in seconds since 1970."""
        with suppress(OSError):
            return self._folder.configuration.stat().st_mtime
        return None

    def initialized_from(self) -> str | None:
        return self._folder.stored_initialize_from()

    def command(self) -> bytes | None:
        """Read the record of the flags that the run was last given, if there is one."""
        with suppress(OSError):
            return self._folder.command.read_bytes()
        return None

    def curriculum(self) -> CurriculumState:
        """Return the lessons that the run had reached at its last save, by either trainer."""
        if newest := self._last_saved():
            return newest.curriculum
        return CurriculumState(lessons=mlagents.read_lessons(self.path))

    def parameters(self) -> dict[str, LessonSettings]:
        """Return the environment parameters that were in force at the last save."""
        curriculum = self.curriculum()
        if curriculum.settings or curriculum.overrides or not self.has_settings:
            return curriculum.in_force()
        lessons = {}
        for name, parameter in self.settings().environment_parameters.items():
            number = min(curriculum.lessons.get(name, 0), len(parameter.curriculum) - 1)
            lessons[name] = parameter.curriculum[number]
        return lessons

    def simulation(self) -> dict[str, Any]:
        """Return the settings that decide how the scene behaves, by section and key."""
        return self.settings().simulation if self.has_settings else {}

    # Checkpoints

    def newest_checkpoint(self, behavior: str) -> Checkpoint | None:
        """Read the newest intact checkpoint, unless ML-Agents has trained the behaviour since.

        Raises:
            CorralError: The behaviour has checkpoints, and all are damaged.
        """
        return self._checkpoints(behavior).newest()

    def newest_metadata(self, behavior: str) -> CheckpointMetadata | None:
        """As `newest_checkpoint`, but read only a header, and never raise."""
        return self._checkpoints(behavior).newest_metadata()

    def saved_at(self) -> float | None:
        """Return the time of the last checkpoint, in seconds since 1970."""
        newest = self._last_saved()
        return newest.created if newest else None

    def mlagents_checkpoint(self, behavior: str) -> Path | None:
        return self._checkpoints(behavior).mlagents_checkpoint()

    def best_checkpoint(self, behavior: str) -> Checkpoint | None:
        """Read the best checkpoint if there is one, or raise `CorralError` if it is damaged."""
        return self._checkpoints(behavior).best(self._best_path(behavior))

    def best_metadata(self, behavior: str) -> CheckpointMetadata | None:
        """As `best_checkpoint`, but read only a header, and never raise."""
        with suppress(CorralError):
            if not self._checkpoints(behavior).is_trained_by_mlagents():
                return read_metadata(self._best_path(behavior))
        return None

    def checkpoint_at(self, behavior: str, step: int) -> Checkpoint:
        """Read the checkpoint of that very step, or else the last that was due by then.

        Raises:
            CorralError: There is no such checkpoint, or it is damaged.
        """
        return self._checkpoints(behavior).at_step(step, self._best_path(behavior))

    def skill_levels(self, behavior: str) -> SkillLevels:
        return SkillLevels.read(self._directory(behavior), self.best_checkpoint(behavior))

    def policies(self, behavior: str) -> dict[int, Path]:
        """List every kept policy by step, as its model if it has one and else as its checkpoint."""
        return self._checkpoints(behavior).policies()

    # Models

    def models(self, *, best: bool = False) -> dict[str, Path]:
        """Find each behaviour's last or best model, even in a folder that has only models."""
        models = files.find_models(self.path, self._stems, best=best)
        if not best:
            return models
        return {
            name: path
            for name, path in models.items()
            if not self._checkpoints(name).is_trained_by_mlagents()
        }

    def frozen_models(self) -> dict[str, Path]:
        """Find the run's copy of each listed behaviour's `frozen_model`."""
        if not any(self._folder.logs.glob("opponent-*")):  # Quicker than reading the settings.
            return {}
        copies = {
            name: self._folder.opponent_copy(name, each.frozen_model)
            for name, each in self.settings().behaviors.items()
            if each.frozen_model
        }
        return {name: self._check_inside(copy) for name, copy in copies.items() if copy.exists()}

    def model_for(self, behavior: str) -> Path:
        """Find a behaviour's last model, or else the run's only one, or raise `CorralError`."""
        models = self.models()
        if behavior in models or len(models) == 1:
            return models.get(behavior) or next(iter(models.values()))
        listed = f", only for {', '.join(map(repr, models))}" if models else ""
        raise CorralError(f"{self.path} has no model for {behavior!r}{listed}.")

    def read_model(self, behavior: str, *, best: bool) -> bytes | None:
        """Read a model if there is one, or raise `CorralError` if it is a link to elsewhere."""
        with suppress(OSError, KeyError):
            return self._check_inside(self.models(best=best)[behavior]).read_bytes()
        return None

    def model_path(self, behavior: str, *, best: bool = False) -> Path:
        """Return where a behaviour's model belongs."""
        return self.path / self._folder.model(behavior, best=best).name

    def skill_model_path(self, behavior: str, share: float) -> Path:
        directory = self._directory(behavior)
        return directory / f"{directory.name}-skill{share * 100:.0f}.onnx"

    def stat_model_path(self, behavior: str, key: str, value: float) -> Path:
        directory = self._directory(behavior)
        label = "".join(filter(str.isalnum, key.rpartition("/")[2]))[:64]
        number = f"{value:g}".replace("-", "minus")  # A model named B-5.onnx would be of step 5.
        return directory / f"{directory.name}-stat-{label}{number}.onnx"

    # Statistics

    def live_address(self) -> str | None:
        """Return where the run's learner listens, or None if it has ended or died."""
        return self._folder.live_address()

    @property
    def may_be_live(self) -> bool:
        """Quicker than `live_address`, but also true of a killed run."""
        return os.path.lexists(self._folder.address)

    @property
    def has_own_authority(self) -> bool:
        """Whether the learner speaks TLS, as it does when it listens beyond loopback."""
        return self._folder.authority.exists()

    def status_times(self) -> tuple[float, ...]:
        """Return when the status files were written, if they were, in seconds since 1970."""
        paths = map(self._check_inside, (self._folder.stats, self._folder.result))
        return tuple(path.stat().st_mtime for path in paths if path.exists())

    def status(self) -> RunStatus:
        """Say how the run stands by its intact files, or raise `CorralError` for a foreign link."""
        for path in (self._folder.stats, self._folder.result, self._folder.learner_log):
            self._check_inside(path)
        damage: tuple[str, ...] = ()
        if self._has_stats():
            try:
                return read_saved_status(self._folder)
            except CorralError:
                damage = (STATS_DAMAGE,)
        return recover_status(self._folder, self._all_newest_metadata())._replace(damage=damage)

    def damage(self) -> list[str]:
        """Say of each damaged file what is wrong, and what to do."""
        descriptions = [*self.status().damage, self.check_settings().damage]
        return [text for text in descriptions if text]

    def stats(self) -> RunStats:
        """Read the statistics of the last save, or raise `CorralError` if there are none."""
        return self.status().stats or read_last_stats(self._folder)

    def mlagents_results(self) -> dict[str, tuple[int, float | None]]:
        """Return each behaviour's last step and mean reward, as ML-Agents recorded them."""
        return mlagents.read_results(self.path)

    def curve_file(self) -> Path:
        """Return the run's own record of its curves, or `stats.csv` if the run has no record."""
        return files.find_curve_file(self._folder)

    def event_files(self) -> dict[str, list[Path]]:
        """List each behaviour's event files, oldest first, unless `curve_file` has their curves."""
        return files.find_event_files(self.path, self._folder)

    def summaries(self) -> list[Summary]:
        """Read the curves that the checkpoints hold, which leave out sensors and actions."""
        checkpoints = filter(None, map(self.newest_checkpoint, self.behaviors))
        return [summary for checkpoint in checkpoints for summary in checkpoint.history]

    # Files

    @property
    def logs(self) -> Path:
        return self._check_inside(self._folder.logs)

    def result_files(self) -> dict[PurePosixPath, Path]:
        """Map each result of a trainer to the file with its present content. Links are left out."""
        return files.find_result_files(self._folder)

    def check_links(self) -> None:
        """Raise `CorralError` if a link leads out of the folder."""
        for file in file_names.list_files(self.path):
            self._check_inside(self.path / file)

    @cached_property
    def _stems(self) -> dict[str, str]:
        return dict(self._folder.stems)

    def _directory(self, behavior: str) -> Path:
        return self.path / self._stems.get(behavior, file_names.escape(behavior))

    def _checkpoints(self, behavior: str) -> StoredCheckpoints:
        return StoredCheckpoints(behavior, self._directory(behavior))

    def _best_path(self, behavior: str) -> Path:
        return self._directory(behavior) / self._folder.best_checkpoint(behavior).name

    def _all_newest_metadata(self) -> dict[str, CheckpointMetadata]:
        stored = {name: self.newest_metadata(name) for name in self.behaviors}
        return {name: metadata for name, metadata in stored.items() if metadata}

    def _last_saved(self) -> CheckpointMetadata | None:
        stored = self._all_newest_metadata().values()
        return max(stored, key=lambda metadata: metadata.elapsed_s, default=None)

    def _has_stats(self) -> bool:
        """Whether corral has saved statistics, which ML-Agents has not outdated since."""
        if not self._folder.stats.exists():
            return False
        if not mlagents.find_checkpoints(self.path):  # Quicker than listing the behaviours.
            return True
        saved = [name for name in self.behaviors if find_checkpoints(self._directory(name))]
        is_outdated = all(self._checkpoints(name).is_trained_by_mlagents() for name in saved)
        return not (saved and is_outdated)

    def _check_inside(self, path: Path) -> Path:
        return files.check_inside(self._folder, path)
