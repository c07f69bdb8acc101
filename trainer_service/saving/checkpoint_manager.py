"""Writing and rotating one behaviour's checkpoints, and keeping its models in step with them."""

import errno
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.output.files import move
from trainer_service.core.scoring.limits import total_excess
from trainer_service.core.specs import BehaviorSpec
from trainer_service.runs import mlagents
from trainer_service.runs.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from trainer_service.runs.file_names import newer_model
from trainer_service.runs.metadata import BY_SKILL, SUFFIX, find_checkpoints, read_metadata
from trainer_service.runs.older_formats import has_doubtful_rank
from trainer_service.runs.replacement import set_aside
from trainer_service.runs.run_folder import RunFolder
from trainer_service.runs.skill_levels import SkillLevels
from trainer_service.saving.model_copy import ModelCopy
from trainer_service.saving.model_files import ModelFiles

log = logging.getLogger(__name__)

_MIN_KEPT = 2  # so that a resume can fall back if the newest checkpoint is damaged


class SavedElsewhereError(CorralError):
    """A save went to the rescue folder instead of the run's."""


class CheckpointManager:
    """One behaviour's files. The methods run on the storage thread, and the paths never change."""

    def __init__(
        self, behavior: str, settings: RunSettings, folder: RunFolder, export_to: Path | None = None
    ) -> None:
        self._behavior = behavior
        self._run_settings = settings
        self._folder = folder
        self._settings = settings.for_behavior(behavior)
        self.directory = folder.behavior(behavior)
        self._prefix = folder.checkpoint_prefix(behavior)
        self._best_checkpoint = folder.best_checkpoint(behavior)
        self._model = folder.model(behavior)
        self._best_model = folder.model(behavior, best=True)
        copy = ModelCopy(export_to / self._model.name, folder) if export_to else None
        self.models = ModelFiles(behavior, self._model, copy)
        self.mlagents_fingerprint = mlagents.fingerprint(self.directory)
        self._latest: tuple[Checkpoint, SkillLevels] | None = None
        self._saved_levels: dict[Path, Checkpoint] = {}  # all but the best
        self._newest_path: Path | None = None
        self._saved_best: Checkpoint | None = None

    def checkpoint_path(self, step: int) -> Path:
        return self.directory / f"{self._prefix}-{step}{SUFFIX}"

    def adopt_existing_files(
        self, spec: BehaviorSpec, resumed: Checkpoint | None, lessons: int
    ) -> SkillLevels:
        """On a resume, queue every model that may be stale, and return the skill levels.

        Args:
            spec: The behaviour as it is now.
            lessons: How many lessons the run has completed.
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
            model = path.with_suffix(".onnx")
            if not model.exists():
                with suppress(CorralError):
                    self.models.add(model, read_checkpoint(path))
        stored = resumed.metadata.spec
        keeps_engine = not spec.depends_on_engine or spec.package.engine == stored.package.engine
        suits_package = keeps_engine and not spec.reorders_images_of(stored)
        levels = self._read_levels(resumed, lessons, suits_package)
        with suppress(OSError):  # The next save tries again.
            self._write_levels(levels)
        if spec.depends_on_engine:  # A model from `corral export --engine` is not stale.
            is_barracuda = stored.package.engine == "barracuda"
            self.models.keep_exports_for("sentis" if is_barracuda else "barracuda")
        self._latest = resumed, levels
        return levels

    def save(self, checkpoint: Checkpoint, levels: SkillLevels, *, is_final: bool) -> None:
        """Write a checkpoint and any new skill levels, and leave their models pending.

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
            self.models.write_next()
        except OSError as error:
            self._rescue(f"Cannot save the model of {self._behavior!r}: {error}.", error, is_final)
        if is_final and not self.models.has_pending:
            self.models.finish()
        return self.models.has_pending

    def is_checkpoint_deleted(self) -> bool:
        """Whether the newest checkpoint that this run wrote or resumed from has vanished."""
        return self._newest_path is not None and not os.path.lexists(self._newest_path)

    def _write_checkpoints(self, checkpoint: Checkpoint, levels: SkillLevels) -> None:
        path = self.checkpoint_path(checkpoint.metadata.step)
        metadata = checkpoint.metadata
        with suppress(CorralError):
            existing = read_metadata(path)
            if not existing.is_interim:  # A lasting checkpoint stays lasting.
                kept = {"is_interim": False, "due_step": existing.due_step or metadata.due_step}
                metadata = metadata.model_copy(update=kept)
        checkpoint = checkpoint._replace(path=path, metadata=metadata)
        write_checkpoint(checkpoint)
        self._record_newest(checkpoint)
        for outdated in self._outdated_checkpoints():
            model = outdated.with_suffix(".onnx")
            self.models.discard(model)
            with suppress(OSError):  # Another program has a file open. The next save tries again.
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
        is_best_saved = levels.best is self._saved_best and self._best_checkpoint.exists()
        if levels.best and not is_best_saved:
            write_checkpoint(levels.best._replace(path=self._best_checkpoint))
            self._record_best(levels.best)
        for path in self._saved_levels.keys() - by_path.keys():
            with suppress(OSError):
                path.unlink()
        self._saved_levels = by_path

    def _record_newest(self, checkpoint: Checkpoint) -> None:
        self._newest_path = checkpoint.path
        self.models.add(self._model, checkpoint)
        self.models.add(checkpoint.path.with_suffix(".onnx"), checkpoint)

    def _record_best(self, best: Checkpoint) -> None:
        self._saved_best = best
        self.models.add(self._best_model, best)

    def _outdated_checkpoints(self) -> set[Path]:
        """Only lasting checkpoints count towards `keep_checkpoints`, as interim ones come often."""
        paths = find_checkpoints(self.directory)
        keep = self._settings.keep_checkpoints
        interim = set(filter(_is_interim, paths))
        lasting = [path for path in paths if path not in interim]
        outdated = interim.difference(paths[-_MIN_KEPT:])
        if keep > 0:
            outdated.update(lasting[:-keep])
        return outdated

    def _rescue(self, failure: str, error: OSError, is_final: bool) -> NoReturn:
        """Save in the rescue folder, unless the disk is only full and there is time to free it."""
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        if self._latest is None or (is_disk_full and not is_final):
            raise CorralError(failure) from None
        checkpoint, levels = self._latest
        interim = checkpoint.metadata.model_copy(update={"is_interim": True})
        try:
            folder = self._folder.rescue_folder
            folder.write_configuration(self._run_settings)
            rescue = CheckpointManager(self._behavior, self._run_settings, folder)
            rescue._write_checkpoints(checkpoint._replace(metadata=interim), levels)
            while rescue.models.has_pending:
                rescue.models.write_next()
        except OSError:
            raise CorralError(failure) from None
        raise SavedElsewhereError(f"{failure} It is saved in {folder.path} instead.") from None

    def _read_levels(self, resumed: Checkpoint, lessons: int, suits_package: bool) -> SkillLevels:
        """Read the stored levels, or set them aside if new scores would not compare with theirs."""
        stored_best = None
        with suppress(CorralError):
            stored_best = read_checkpoint(self._best_checkpoint)
        levels = SkillLevels.read(self.directory, stored_best)
        if best := levels.best:
            metadata = best.metadata
            is_same_scale = bool(metadata.settings["self_play"]) == bool(self._settings.self_play)
            versus = self._settings.model_dump(mode="json")["versus"]
            is_same_scale &= metadata.settings.get("versus", []) == versus
            is_reached = metadata.rank is not None and metadata.rank.lessons <= lessons
            is_doubtful = has_doubtful_rank(metadata.model_dump(), resumed.metadata.model_dump())
            limits = self._settings.stat_limits
            stats = metadata.score.stats if metadata.score else {}
            breaks_new_limit = limits != metadata.limits and total_excess(limits, stats) > 0
            if (
                is_doubtful
                or breaks_new_limit
                or not (is_same_scale and is_reached and suits_package)
            ):
                self._set_levels_aside(metadata.step)
                return SkillLevels()
        if stored_best:
            self._record_best(stored_best)
        kept = (*levels.early, *levels.scored)
        self._saved_levels = {each.path: each for each in kept if each is not stored_best}
        return levels

    def _set_levels_aside(self, best_step: int) -> None:
        best = self._best_checkpoint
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
        levels = find_checkpoints(self.directory, by_skill=True)
        files = [self._model, self._best_model, *levels, self._best_checkpoint, *numbered]
        existing = [file for file in files if file.exists()]
        if not existing:
            return
        try:
            destination = set_aside(existing, self._folder.path)
        except OSError as error:
            raise CorralError(f"Cannot move the models of {name!r}: {error}.") from None
        log.warning("%s has models but no checkpoint. They are kept in %s.", name, destination)


def _is_interim(path: Path) -> bool:
    with suppress(CorralError):
        return read_metadata(path).is_interim
    return False
