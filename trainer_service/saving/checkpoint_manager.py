"""Writing and rotating one behaviour's checkpoints, and keeping its models in step with them."""

import errno
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.output.files import FileInUseError, move, write_atomically
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.unity_package import InferenceEngine
from trainer_service.runs import mlagents
from trainer_service.runs.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from trainer_service.runs.file_names import newer_model
from trainer_service.runs.metadata import BY_SKILL, SUFFIX, find_checkpoints, read_metadata
from trainer_service.runs.older_formats import has_doubtful_rank
from trainer_service.runs.replacement import set_aside
from trainer_service.runs.run_folder import RunFolder
from trainer_service.runs.skill_levels import SkillLevels
from trainer_service.saving.export import export_checkpoint
from trainer_service.saving.model_copy import ModelCopy

log = logging.getLogger(__name__)

_MIN_KEPT = 2  # so that a damaged interim checkpoint has one to fall back on


class SavedElsewhereError(CorralError):
    """A save went to the rescue folder instead of the run's."""


class CheckpointManager:
    """One behaviour's files. Its methods run on the storage thread, and its paths never change."""

    def __init__(
        self, behavior: str, settings: RunSettings, folder: RunFolder, export_to: Path | None = None
    ) -> None:
        self._behavior = behavior
        self._run_settings = settings
        self._folder = folder
        self._settings = settings.for_behavior(behavior)
        self.directory = folder.behavior(behavior)
        self.model = folder.model(behavior)
        self._prefix = folder.checkpoint_prefix(behavior)
        self.best_checkpoint = folder.best_checkpoint(behavior)
        self._best_model = folder.model(behavior, best=True)
        self._copy = export_to and ModelCopy(export_to / self.model.name, folder)
        self.mlagents_fingerprint = mlagents.fingerprint(self.directory)
        self._latest: tuple[Checkpoint, SkillLevels] | None = None
        self._saved_levels: dict[Path, Checkpoint] = {}  # all but the best
        self._newest_path: Path | None = None
        self._saved_best: Checkpoint | None = None
        self._pending_models: dict[Path, Checkpoint] = {}  # the source of each
        self._stale_models: set[Path] = set()  # whose export failed
        self._open_models: set[Path] = set()  # that another program kept from changing
        self._export_error = ""

    def checkpoint_path(self, step: int) -> Path:
        return self.directory / f"{self._prefix}-{step}{SUFFIX}"

    def adopt_existing_files(
        self, spec: BehaviorSpec, resumed: Checkpoint | None, lessons: int
    ) -> SkillLevels:
        """On a resume, queue every model that may be stale, and return the skill levels.

        Args:
            spec: The behaviour as it is now.
            lessons: How many the run has completed.
        """
        options = self._run_settings.checkpoint_settings
        if options.inference or not (options.resume and self._folder.lease.is_ours()):
            return SkillLevels()
        if resumed is None:
            if not (self.directory / mlagents.CHECKPOINT).exists():
                self._set_models_aside()
            return SkillLevels()
        self._record_newest(resumed)
        for path in find_checkpoints(self.directory)[:-1]:
            if not path.with_suffix(".onnx").exists():
                with suppress(CorralError):
                    self._pending_models[path.with_suffix(".onnx")] = read_checkpoint(path)
        stored = resumed.metadata.spec
        keeps_engine = not spec.depends_on_engine or spec.package.engine == stored.package.engine
        suits_package = keeps_engine and not spec.reorders_images_of(stored)
        levels = self._read_levels(resumed, lessons, suits_package)
        with suppress(OSError):  # The next save tries again.
            self._write_levels(levels)
        if spec.depends_on_engine:  # A model from `corral export --engine` is not stale.
            is_barracuda = stored.package.engine == "barracuda"
            for path, source in list(self._pending_models.items()):
                model = self.try_export(source, "sentis" if is_barracuda else "barracuda")
                if model and _has_content(path, model):
                    del self._pending_models[path]
        self._latest = resumed, levels
        return levels

    def save(self, checkpoint: Checkpoint, levels: SkillLevels, *, is_final: bool) -> None:
        """Write a checkpoint and any new skill levels. Its model and the best become pending.

        Args:
            is_final: Whether the run is ending, so that a full disk cannot be waited for.

        Raises:
            CorralError: A write failed. Earlier checkpoints are intact.
        """
        self._latest = checkpoint, levels
        try:
            if not self._folder.lease.is_ours():
                raise PermissionError("another learner has taken the run over")
            self._write_checkpoints(checkpoint, levels)
        except OSError as error:
            failure = f"Cannot save {self._behavior!r} at step {checkpoint.metadata.step}: {error}."
            self._rescue(failure, error, is_final)

    def save_next_model(self, is_final: bool) -> bool:
        """Export one checkpoint whose models are pending, and return whether more are.

        Raises:
            CorralError: A write failed, or the final save would leave a stale model.
        """
        if not self._folder.lease.is_ours():
            return False
        try:
            self._write_next_model()
        except OSError as error:
            self._rescue(f"Cannot save the model of {self._behavior!r}: {error}.", error, is_final)
        if is_final and not self._pending_models:
            for path in filter(Path.exists, sorted(self._stale_models)):
                raise CorralError(f"{path} is out of date: {self._export_error}.")
            self._replace_open_models()
            if self._copy:
                self._copy.flush()
        return bool(self._pending_models)

    def try_export(
        self, checkpoint: Checkpoint, engine: InferenceEngine | None = None
    ) -> bytes | None:
        """Only warn of a failure: a policy with a plugin's encoder may train but not export."""
        try:
            return export_checkpoint(checkpoint, engine)
        except Exception as error:
            self._export_error = str(error)
            log.warning(
                "Cannot export %s to ONNX: %s. Training and checkpoints go on.",
                *(self._behavior, error),
                exc_info=log.isEnabledFor(logging.DEBUG),
            )
        return None

    def is_checkpoint_deleted(self) -> bool:
        """Whether the newest checkpoint that this run wrote or resumed from has vanished."""
        return self._newest_path is not None and not os.path.lexists(self._newest_path)

    def _write_checkpoints(self, checkpoint: Checkpoint, levels: SkillLevels) -> None:
        path = self.checkpoint_path(checkpoint.metadata.step)
        metadata = checkpoint.metadata
        with suppress(CorralError):
            if not (existing := read_metadata(path)).is_interim:  # A lasting one stays lasting.
                kept = {"is_interim": False, "due_step": existing.due_step or metadata.due_step}
                metadata = metadata.model_copy(update=kept)
        write_checkpoint(checkpoint := checkpoint._replace(path=path, metadata=metadata))
        self._record_newest(checkpoint)
        for outdated in self._outdated_checkpoints():
            self._pending_models.pop(model := outdated.with_suffix(".onnx"), None)
            with suppress(OSError):  # Another program has one open. The next save tries again.
                for file in (newer_model(model), model, outdated):
                    file.unlink(missing_ok=True)
        self._write_levels(levels)

    def _write_levels(self, levels: SkillLevels) -> None:
        """Write the weaker levels first, since one of them may be the outgoing best."""
        by_path = {
            self.directory / f"{self._prefix}-{each.metadata.step}{BY_SKILL}{SUFFIX}": each
            for each in levels.weaker
        }
        for path, level in by_path.items():
            if level is not self._saved_levels.get(path) or not path.exists():
                write_checkpoint(level._replace(path=path))
        is_best_saved = levels.best is self._saved_best and self.best_checkpoint.exists()
        if levels.best and not is_best_saved:
            write_checkpoint(levels.best._replace(path=self.best_checkpoint))
            self._record_best(levels.best)
        for path in self._saved_levels.keys() - by_path.keys():
            with suppress(OSError):
                path.unlink()
        self._saved_levels = by_path

    def _record_newest(self, checkpoint: Checkpoint) -> None:
        self._newest_path = checkpoint.path
        for model in (self.model, checkpoint.path.with_suffix(".onnx")):
            self._pending_models[model] = checkpoint

    def _record_best(self, best: Checkpoint) -> None:
        self._saved_best = self._pending_models[self._best_model] = best

    def _write_next_model(self) -> None:
        pending = self._pending_models
        if not pending:
            return
        source = pending.get(self.model) or next(iter(pending.values()))  # Unity's model first.
        model = self.try_export(source)
        for path in [path for path, checkpoint in pending.items() if checkpoint is source]:
            if model is None:
                self._stale_models.add(path)
            else:
                self._write_model(path, model)
                self._stale_models.discard(path)
                if self._copy and path == self.model:
                    self._copy.update(model)
            del pending[path]

    def _write_model(self, path: Path, model: bytes) -> None:
        try:
            if not _has_content(path, model):
                write_atomically(path, model)
                if path != self.model:
                    log.info("Exported %s", path)
        except FileInUseError as error:
            write_atomically(newer_model(path), model)
            if path not in self._open_models:
                log.warning("%s. The newer model is %s.", error, newer_model(path))
            self._open_models.add(path)
        else:
            self._open_models.discard(path)
            with suppress(OSError):
                newer_model(path).unlink()

    def _replace_open_models(self) -> None:
        """Try once more at the end of the run, which must not exit 0 with a stale model."""
        for path in sorted(self._open_models):
            try:
                with suppress(FileNotFoundError):  # Its checkpoint has been pruned.
                    move(newer_model(path), path)
            except OSError as error:
                raise CorralError(
                    f"{error}, and so is out of date. The current model is {newer_model(path)}."
                ) from None

    def _outdated_checkpoints(self) -> set[Path]:
        """Interim checkpoints do not count towards `keep_checkpoints`, or they would oust all."""
        paths = find_checkpoints(self.directory)
        keep = self._settings.keep_checkpoints
        interim = set(filter(_is_interim, paths))
        permanent = [path for path in paths if path not in interim]
        return interim.difference(paths[-_MIN_KEPT:]).union(permanent[:-keep] if keep > 0 else [])

    def _rescue(self, failure: str, error: OSError, is_final: bool) -> NoReturn:
        """Save in the rescue folder, unless the disk is only full and there is time to free it."""
        if self._latest is None or (error.errno in (errno.ENOSPC, errno.EDQUOT) and not is_final):
            raise CorralError(failure) from None
        checkpoint, levels = self._latest
        interim = checkpoint.metadata.model_copy(update={"is_interim": True})
        try:
            (folder := self._folder.rescue_folder).write_configuration(self._run_settings)
            rescue = CheckpointManager(self._behavior, self._run_settings, folder)
            rescue._write_checkpoints(checkpoint._replace(metadata=interim), levels)
            while rescue._pending_models:
                rescue._write_next_model()
        except OSError:
            raise CorralError(failure) from None
        raise SavedElsewhereError(f"{failure} It is saved in {folder.path} instead.") from None

    def _read_levels(self, resumed: Checkpoint, lessons: int, suits_package: bool) -> SkillLevels:
        """Set the levels aside instead, if their scores cannot be compared with new ones."""
        stored_best = None
        with suppress(CorralError):
            stored_best = read_checkpoint(self.best_checkpoint)
        levels = SkillLevels.read(self.directory, stored_best)
        if best := levels.best:
            metadata = best.metadata
            is_same_scale = bool(metadata.settings["self_play"]) == bool(self._settings.self_play)
            is_reached = metadata.rank is not None and metadata.rank.lessons <= lessons
            is_doubtful = has_doubtful_rank(metadata.model_dump(), resumed.metadata.model_dump())
            if is_doubtful or not (is_same_scale and is_reached and suits_package):
                self._set_levels_aside(metadata.step)
                return SkillLevels()
        if stored_best:
            self._record_best(stored_best)
        kept = (*levels.early, *levels.scored)
        self._saved_levels = {each.path: each for each in kept if each is not stored_best}
        return levels

    def _set_levels_aside(self, best_step: int) -> None:
        best = self.best_checkpoint
        with suppress(OSError):
            if weaker := find_checkpoints(self.directory, by_skill=True):
                set_aside(weaker, self._folder.path)
            renamed = move(best, best.with_stem(f"{self._prefix}-{best_step}-best"))
            log.info("The best model's score no longer applies. It is kept as %s.", renamed)
            move(self._best_model, renamed.with_suffix(".onnx"))

    def _set_models_aside(self) -> None:
        """Keep the models of a behaviour without checkpoints from being overwritten."""
        name = self._behavior
        numbered = self.directory.glob("*-[0-9]*.onnx")
        levels = *find_checkpoints(self.directory, by_skill=True), self.best_checkpoint
        files: Sequence[Path] = self.model, self._best_model, *levels, *numbered
        if existing := list(filter(Path.exists, files)):
            try:
                destination = set_aside(existing, self._folder.path)
            except OSError as error:
                raise CorralError(f"Cannot move the models of {name!r}: {error}.") from None
            log.warning("%s has models but no checkpoint. They are kept in %s.", name, destination)


def _is_interim(path: Path) -> bool:
    with suppress(CorralError):
        return read_metadata(path).is_interim
    return False


def _has_content(path: Path, content: bytes) -> bool:
    with suppress(OSError):
        return path.read_bytes() == content
    return False
