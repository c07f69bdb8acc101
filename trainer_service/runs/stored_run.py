"""`StoredRun`, which answers every question about what a run's folder holds.

Whatever only reads runs imports this module and no other of the package.
"""

import os
import re
import threading
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self

from trainer_service.config.loading import load_configuration
from trainer_service.config.parameters import LessonSettings
from trainer_service.config.parsing.document import read_document
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.output.commands import command_line
from trainer_service.core.output.logs import without_warnings
from trainer_service.core.stats.run_stats import RunStats, Summary
from trainer_service.runs import file_names, mlagents
from trainer_service.runs.checkpoint import (
    Checkpoint,
    read_checkpoint,
    read_newest,
    write_checkpoint,
)
from trainer_service.runs.file_names import (
    EVENTS,
    behavior_name,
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
from trainer_service.runs.run_folder import RunFolder
from trainer_service.runs.skill_levels import SkillLevels, skill_shares
from trainer_service.runs.status import (
    RunStatus,
    read_last_stats,
    read_saved_status,
    read_seeds,
    recover_status,
)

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

_STATS_DAMAGE = (
    "run_logs/stats.json is damaged. The figures are from the checkpoints and curves instead.\n"
    "It holds nothing that training or the models need. Delete it, or let a resume write it again."
)
_SETTINGS_DAMAGE = (
    "configuration.yaml is damaged. The curves and models do not depend on it.\n{error}\n"
    "Mend the file, or name the run's own YAML file when you resume, which writes it again."
)
_SILENCING = threading.Lock()  # `without_warnings` acts on the whole process.
_MAX_DEPTH = 4  # A run id may have slashes.
_OWN_EVENTS = re.compile(rf"{re.escape(EVENTS)}\d+\.\d{{6}}\.")  # ML-Agents' have whole seconds.
_MODEL_SUFFIX = re.compile(rf"(-best|-\d+)?({file_names.NEWER})?$")


class CheckedSettings(NamedTuple):
    """A run's settings, or else what is wrong with their file and what to do, if it needs one."""

    settings: RunSettings | None = None
    damage: str = ""


class StoredRun:
    """A run of corral or of ML-Agents, live or ended. Make a new one to see new behaviours.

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
            # Only now is the folder listed, since it might be a whole disk's.
            is_run = run.has_settings or find_checkpoints(parent / inner)
            if is_run and any(inner in file_names.files_of(s) for s in run._stems.values()):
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
        """Read the settings, leaving those of plugins unread, or raise `CorralError`."""
        if not self.has_settings:
            name = self._folder.configuration.name
            raise CorralError(f"{self.path} is not a run: it has no {name}.")
        return load_configuration(self._folder.configuration).settings

    def seeds(self) -> list[int]:
        """List the seeds of the start and of each resume that changed it, if they are recorded."""
        return read_seeds(self._folder)

    def resume_command(self, settings: RunSettings) -> str:
        """Return a command that continues the run from any working folder."""
        env = settings.env_settings
        words = ["corral", "train", "--resume", "--run-id", self.name]
        words += ["--results-dir", str(self._folder.path.parent)]
        if env.env_path and self.command() is None:  # Show what the user may never have named.
            words += ["--env", env.env_path, *["--env-args"] * bool(env.env_args), *env.env_args]
        return command_line(words)

    def check_settings(self) -> CheckedSettings:
        """Read the settings, or say what is wrong with their file. This never raises."""
        try:
            if not (self.has_settings or self.has_stats):
                return CheckedSettings()
            return CheckedSettings(self._intact_settings())
        except CorralError as error:
            return CheckedSettings(damage=_SETTINGS_DAMAGE.format(error=error))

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
        return {
            name: each.curriculum[: curriculum.lessons.get(name, 0) + 1][-1]
            for name, each in self.settings().environment_parameters.items()
        }

    def simulation(self) -> dict[str, Any]:
        """Return the settings that decide how the scene behaves, by section and key."""
        return self.settings().simulation if self.has_settings else {}

    # Checkpoints

    def newest_checkpoint(self, behavior: str) -> Checkpoint | None:
        """Read the newest intact checkpoint, unless ML-Agents has trained the behaviour since.

        Raises:
            CorralError: The behaviour has checkpoints, and all are damaged.
        """
        newest = read_newest(self._directory(behavior))
        return newest if newest and not self._is_superseded(behavior, newest.metadata) else None

    def newest_metadata(self, behavior: str) -> CheckpointMetadata | None:
        """As `newest_checkpoint`, but read only a header, and never raise."""
        for path in reversed(find_checkpoints(self._directory(behavior))):
            with suppress(CorralError):
                metadata = read_metadata(path)
                return None if self._is_superseded(behavior, metadata) else metadata
        return None

    def saved_at(self) -> float | None:
        """Return the time of the last checkpoint, in seconds since 1970."""
        newest = self._last_saved()
        return newest.created if newest else None

    def mlagents_checkpoint(self, behavior: str) -> Path | None:
        path = self._directory(behavior) / mlagents.CHECKPOINT
        return path if path.exists() else None

    def best_checkpoint(self, behavior: str) -> Checkpoint | None:
        """Read the best checkpoint if there is one, or raise `CorralError` if it is damaged."""
        path = self._best_path(behavior)
        return read_checkpoint(path) if path.exists() and self._is_corrals(behavior) else None

    def best_metadata(self, behavior: str) -> CheckpointMetadata | None:
        with suppress(CorralError):
            return read_metadata(self._best_path(behavior)) if self._is_corrals(behavior) else None
        return None

    def checkpoint_at(self, behavior: str, step: int) -> Checkpoint:
        """Read the checkpoint of that very step, or else the last that was due by then.

        Raises:
            CorralError: There is none, or it is damaged.
        """
        stored = {}
        for path in (*find_checkpoints(self._directory(behavior)), self._best_path(behavior)):
            with suppress(CorralError):
                stored[path] = read_metadata(path)
        order = {
            path: (each.step == step, each.due_step or each.step, each.rank is None, -each.step)
            for path, each in stored.items()
            if (each.due_step or each.step) <= step
        }
        if not order:
            listed = ", ".join(map(str, sorted({each.step for each in stored.values()})))
            raise CorralError(f"{behavior} has no checkpoint up to step {step}. It has {listed}.")
        return read_checkpoint(max(order, key=order.__getitem__))

    def skill_levels(self, behavior: str) -> SkillLevels:
        return SkillLevels.read(self._directory(behavior), self.best_checkpoint(behavior))

    def policies(self, behavior: str) -> dict[int, Path]:
        """List every kept policy by step, as its model if it has one and else as its checkpoint."""
        files = {}
        for path in self._directory(behavior).glob(f"*{SUFFIX}"):
            with suppress(CorralError):
                files[read_metadata(path).step] = path
        for path in self._directory(behavior).glob("*.onnx"):
            if match := re.search(r"-(\d+)$", path.stem):
                files[int(match[1])] = path
        return dict(sorted(files.items()))

    # Models

    def models(self, *, best: bool = False) -> dict[str, Path]:
        """Find each behaviour's last or best model, even in a folder that has only models."""
        names = {stem: name for name, stem in self._stems.items()}
        models = {}
        for path in sorted(self.path.glob("*.onnx")):
            is_best = path.stem.endswith("-best") and path.stem not in names  # It may be a name.
            if is_best == best and path.is_file() and not path.stem.endswith(file_names.NEWER):
                stem = path.stem.removesuffix("-best") if best else path.stem
                models[names.get(stem, behavior_name(stem))] = file_names.current_model(path)
        return {name: path for name, path in models.items() if not best or self._is_corrals(name)}

    def model_path(self, behavior: str, *, best: bool = False) -> Path:
        """Return where a behaviour's model belongs."""
        return self.path / self._folder.model(behavior, best=best).name

    def skill_model_path(self, behavior: str, share: float) -> Path:
        directory = self._directory(behavior)
        return directory / f"{directory.name}-skill{share * 100:.0f}.onnx"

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
        files = (self._own_file(path) for path in (self._folder.stats, self._folder.result))
        return tuple(path.stat().st_mtime for path in files if path.exists())

    def settings_time(self) -> float | None:
        with suppress(OSError):
            return self._folder.configuration.stat().st_mtime
        return None

    def status(self) -> RunStatus:
        """Say how the run stands by its intact files, or raise `CorralError` for a foreign link."""
        for path in (self._folder.stats, self._folder.result, self._folder.learner_log):
            self._own_file(path)
        damage: tuple[str, ...] = ()
        if self.has_stats:
            try:
                return read_saved_status(self._folder)
            except CorralError:
                damage = (_STATS_DAMAGE,)
        stored = {name: self.newest_metadata(name) for name in self.behaviors}
        newest = {name: each for name, each in stored.items() if each}
        return recover_status(self._folder, newest)._replace(damage=damage)

    def damage(self) -> list[str]:
        """Say of each damaged file what is wrong, and what to do."""
        return list(filter(None, (*self.status().damage, self.check_settings().damage)))

    @property
    def has_stats(self) -> bool:
        """Whether corral has saved statistics, which ML-Agents has not outdated since."""
        return self._folder.stats.exists() and not self._is_taken_over()

    def stats(self) -> RunStats:
        """Read the statistics of the last save, or raise `CorralError` if there are none."""
        return self.status().stats or read_last_stats(self._folder)

    def mlagents_results(self) -> dict[str, tuple[int, float | None]]:
        """Return each behaviour's last step and mean reward, as ML-Agents recorded them."""
        results = {}
        for name, section in mlagents.read_status(self.path).items():
            with suppress(LookupError, TypeError, ValueError):
                final = section["final_checkpoint"]
                reward = None if final["reward"] is None else float(final["reward"])
                results[name] = int(final["steps"]), reward
        return results

    def curve_file(self) -> Path:
        """Return the run's own record of its curves, or `stats.csv` if it is too old for one."""
        folder = self._folder
        return self._own_file(folder.curves if folder.curves.exists() else folder.stats_csv)

    def event_files(self) -> dict[str, list[Path]]:
        """List each behaviour's event files, oldest first, apart from those in `curve_file`."""
        has_record = self.curve_file().exists()
        if has_record and not mlagents.find_checkpoints(self.path):
            return {}
        files: dict[str, list[Path]] = {}
        for path in sorted(self.path.glob(f"*/{EVENTS}*")):
            if not (has_record and _OWN_EVENTS.match(path.name)) and self._own_file(path).is_file():
                files.setdefault(behavior_name(path.parent.name), []).append(path)
        return files

    def summaries(self) -> list[Summary]:
        """Read the curves that the checkpoints hold, which lack those of sensors and actions."""
        checkpoints = filter(None, map(self.newest_checkpoint, self.behaviors))
        return [summary for checkpoint in checkpoints for summary in checkpoint.history]

    @property
    def logs(self) -> Path:
        return self._own_file(self._folder.logs)

    # Files

    def result_files(self) -> dict[PurePosixPath, Path]:
        """Map each result of a trainer to the file with its present content. Links are left out."""
        root = self._folder.path
        files = {
            file: file_names.current_model(root / file)
            for file in sorted(written_by_trainer(file_names.list_files(root)))
            if (root / file).resolve() == root / file and not file.stem.endswith(file_names.NEWER)
        }
        if record := files.pop(PurePosixPath(file_names.CURVES), None):
            files[PurePosixPath(self._folder.stats_csv.name)] = record
        return files

    def check_links(self) -> None:
        """Raise `CorralError` if a link leads out of the folder."""
        for file in file_names.list_files(self.path):
            self._own_file(self.path / file)

    def read_model(self, behavior: str, *, best: bool) -> bytes | None:
        """Read a model if there is one, or raise `CorralError` if it is a link to elsewhere."""
        with suppress(OSError, KeyError):
            return self._own_file(self.models(best=best)[behavior]).read_bytes()
        return None

    @cached_property
    def _stems(self) -> dict[str, str]:
        return dict(self._folder.stems)

    def _intact_settings(self) -> RunSettings:
        path = self._own_file(self._folder.configuration)
        if not path.is_file():
            raise CorralError(f"{path} is missing.")
        with _SILENCING, without_warnings():
            settings = self.settings()
            # Both trainers write this section, after those that describe the training.
            if "checkpoint_settings" not in read_document(path):
                raise CorralError(f"{path} has been cut short.")
        return settings

    def _directory(self, behavior: str) -> Path:
        return self.path / self._stems.get(behavior, file_names.escape(behavior))

    def _best_path(self, behavior: str) -> Path:
        return self._directory(behavior) / self._folder.best_checkpoint(behavior).name

    def _last_saved(self) -> CheckpointMetadata | None:
        stored = filter(None, map(self.newest_metadata, self.behaviors))
        return max(stored, key=lambda each: each.elapsed_s, default=None)

    def _is_corrals(self, behavior: str) -> bool:
        """False if ML-Agents has trained the behaviour last."""
        return not self.mlagents_checkpoint(behavior) or self.newest_metadata(behavior) is not None

    def _is_taken_over(self) -> bool:
        if not mlagents.find_checkpoints(self.path):  # Quicker than listing the behaviours.
            return False
        was_corrals = [name for name in self.behaviors if find_checkpoints(self._directory(name))]
        return bool(was_corrals) and not any(map(self._is_corrals, was_corrals))

    def _is_superseded(self, behavior: str, newest: CheckpointMetadata) -> bool:
        """Whether ML-Agents has saved a checkpoint since corral saved this one."""
        directory = self._directory(behavior)
        if newest.mlagents_fingerprint is None:
            return mlagents.newest_step(directory) > newest.step
        return mlagents.fingerprint(directory) not in ("", newest.mlagents_fingerprint)

    def _own_file(self, path: Path) -> Path:
        if not Path(os.path.realpath(path)).is_relative_to(self._folder.path):
            raise CorralError(f"{path.name} is a link that leads out of the run's folder.")
        return path


def behavior_of_file(model: Path) -> str:
    """Guess a behaviour from a file name such as `Ball-best.onnx` or `Ball-5000.onnx`."""
    return behavior_name(_MODEL_SUFFIX.sub("", model.stem))


def find_runs(folder: Path, depth: int = 0) -> list[Path]:
    """List the runs in a results folder, with any folder directly in it that holds none."""
    if os.path.lexists(folder / file_names.LOGS):  # It may hold more, as for the id base/seed2.
        inner = sorted(logs.parent for logs in folder.glob(f"*/{file_names.LOGS}"))
        return [folder, *(run for run in inner if not run.name.startswith((".", mlagents.BACKUP)))]
    runs = []
    with suppress(OSError):
        for entry in sorted(folder.iterdir()) if depth < _MAX_DEPTH else ():
            if entry.is_dir() and not entry.name.startswith("."):
                runs += find_runs(entry, depth + 1)
    has_files = any(os.path.lexists(folder / name) for name in ("configuration.yaml", "stats.csv"))
    if not runs and (depth == 1 or has_files):
        return [folder]
    return runs
