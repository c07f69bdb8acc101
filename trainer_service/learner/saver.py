"""Writing one behaviour's checkpoints and models, the best among them."""

import errno
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from trainer_service.buffers.replay_buffer import ReplayBuffer
from trainer_service.config.behavior import policy_of
from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.files import write_atomically
from trainer_service.core.logs import Throttle
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.unity_package import InferenceEngine
from trainer_service.learner.context import RunContext
from trainer_service.policy.export.unity import export_onnx
from trainer_service.storage.archive import Archive
from trainer_service.storage.checkpoint import Checkpoint
from trainer_service.storage.metadata import CheckpointMetadata, Score
from trainer_service.storage.save_schedule import SaveSchedule
from trainer_service.storage.tensors import rebuild_policy

log = logging.getLogger(__name__)


class Standing(NamedTuple):
    """A behaviour as of one instant."""

    metadata: CheckpointMetadata
    tensors: Mapping[str, Array]
    opponents: Mapping[int, bytes]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Standing":
        """Take what a model is made from.

        Args:
            checkpoint: Any.
        """
        return cls(checkpoint.metadata, checkpoint.tensors, {})

    def export(self, engine: InferenceEngine | None = None) -> bytes:
        """Make a model for Unity.

        Args:
            engine: What will run it, if not the engine of the package that it was trained with.
        """
        spec, settings = self.metadata.spec, self.metadata.settings
        network = policy_of(settings["trainer_type"], settings["network_settings"])
        return export_onnx(rebuild_policy(spec, network, self.tensors), engine)


class SavedElsewhereError(CorralError):
    """A save has gone to the spare folder instead of the run's."""


class Saver:
    """Saves the result of the last sound update, from any thread.

    A save is a checkpoint and then its models. It is whole only with both, but the two can be taken
    apart, so that a run that must stop writes every behaviour's checkpoint first.

    Attributes:
        schedule: Says when a save is due.
        owes_checkpoint: Whether one must still be written before the run ends.
    """

    def __init__(
        self,
        spec: BehaviorSpec,
        run: RunContext,
        archive: Archive,
        step: int,
        standing: Callable[[], Standing],
        experience: ReplayBuffer | None,
        resumed: Checkpoint | None,
    ) -> None:
        """Start owing only the models of a resumed run, which may have been killed within a save.

        Args:
            spec: The behaviour.
            run: What it shares with the others.
            archive: Its place on the disk.
            step: Where it starts.
            standing: Gives it as it stands.
            experience: Saved too, if it wants to be.
            resumed: Its own checkpoint, if it goes on from one.
        """
        self._name, self._run, self._archive = spec.name, run, archive
        self._standing, self._experience = standing, experience
        self._settings = run.settings.for_behavior(spec.name)
        interval, options = (
            self._settings.steps_between_checkpoints,
            run.settings.checkpoint_settings,
        )
        self.schedule = SaveSchedule(step, interval, options.checkpoint_seconds)
        self.owes_checkpoint = False
        self._lock, self._warnings = threading.RLock(), dict[str, Throttle]()
        self._newest: Path | None = None
        self._best: Standing | None = None
        self._owed_models: dict[str, tuple[Standing, Sequence[Path]]] = {}  # by their kind
        self._export_error: str | None = None
        if resumed and not options.inference:
            self._recall(resumed, spec)
        self._saved_best: Standing | None = self._best

    def nominate(self, merit: Score) -> None:
        """Hold on to the policy as it stands, until the next save, if it is the best so far.

        Args:
            merit: What it has achieved.
        """
        to_beat = self._best and self._best.metadata.merit
        if not to_beat or merit > to_beat:
            metadata, tensors, _ = self._standing()
            self._best = Standing(metadata.model_copy(update={"merit": merit}), tensors, {})

    def save(self, *, is_interim: bool = False) -> int:
        """Write a checkpoint and its models, and return the step.

        Args:
            is_interim: Whether it is to last only until there are newer ones.

        Raises:
            CorralError: One could not be written. Earlier checkpoints are intact.
        """
        with self._lock:
            step = self.save_checkpoint(is_interim=is_interim)
            if not (is_interim or self._run.is_stopping.is_set()):
                self.save_experience()
            self.save_models()
        self._run.write_status()
        return step

    def try_to(self, save: Callable[[], object], advice: str) -> bool:
        """Do some saving, or else warn now and then, and say whether the results are safe.

        Args:
            save: One of this class's methods.
            advice: Ends the warning.
        """
        try:
            save()
        except CorralError as error:
            self.schedule.note_failed()
            if self._warnings.setdefault(advice, Throttle()).is_due():
                log.warning("%s %s", error, advice)
            return isinstance(error, SavedElsewhereError)
        self._warnings.clear()
        return True

    def save_checkpoint(self, *, is_interim: bool = False, is_last_chance: bool = False) -> int:
        """Write a checkpoint, and the best one if that is new, and return the step.

        Args:
            is_interim: As for `save`.
            is_last_chance: Do not count on a full disk being freed.

        Raises:
            CorralError: It could not be written to the run's folder.
        """
        with self._lock:
            standing, best = self._standing(), self._best
            step = standing.metadata.step
            try:
                if not self._run.folder.lease.is_ours():
                    raise PermissionError("another learner has taken the run over")
                self._note_checkpoint(self._write(self._archive, standing, is_interim), standing)
                if best is not None and best is not self._saved_best:
                    self._archive.save_best(best.metadata, best.tensors)
                    self._saved_best, self._owed_models["best"] = (
                        best,
                        (best, [self._archive.best_model]),
                    )
            except OSError as error:
                failure = f"Cannot save {self._name!r} at step {step}: {error}."
                self._fail(failure, error, is_last_chance=is_last_chance)
            self.schedule.note_saved(step, is_interim=is_interim)
        return step

    def save_models(self, *, is_last_chance: bool = False) -> None:
        """Write the models that the checkpoints lack. Once the run is stopping, they wait.

        Args:
            is_last_chance: The run is ending, and every behaviour's checkpoint has been written.

        Raises:
            CorralError: One could not be written, or at the last chance an outdated one remains.
        """
        with self._lock:
            for kind, (standing, paths) in list(self._owed_models.items()):
                with self._run.exporting:
                    if self._run.is_stopping.is_set() and not is_last_chance:
                        return
                    model = self._export(standing)
                if model is None:
                    if is_last_chance and any(path.exists() for path in paths):
                        raise CorralError(f"{paths[-1]} is out of date: {self._export_error}.")
                    continue
                try:
                    self._write_model(model, paths)
                except OSError as error:
                    failure = f"Cannot save the model of {self._name!r}: {error}."
                    self._fail(failure, error, is_last_chance=is_last_chance)
                del self._owed_models[kind]

    def save_experience(self) -> None:
        """Write the replay buffer: by far the largest file, which a resume can do without."""
        try:
            if self._experience:
                self._experience.save(self._archive.replay)
        except OSError as error:
            log.warning("Cannot save the replay buffer of %s: %r.", self._name, error)

    def try_export(self) -> None:
        """Export without writing, so that trouble shows at the start of a run, not at its end."""
        with self._run.exporting:
            if not self._run.is_stopping.is_set():
                self._export(self._standing())

    def replace_if_deleted(self) -> None:
        """Save again, with the best policy, if the newest checkpoint has vanished from the disk."""
        if self._newest is not None and self._lock.acquire(blocking=False):
            try:
                if not os.path.lexists(self._newest):
                    self._newest, self._saved_best, self.owes_checkpoint = None, None, True
                    self.try_to(self.save, "It will be tried again.")
            finally:
                self._lock.release()

    def _recall(self, resumed: Checkpoint, spec: BehaviorSpec) -> None:
        """Take up the best policy, and owe the model of every checkpoint that may lack it."""
        stored = resumed.metadata.spec
        self._note_checkpoint(resumed.path, Standing.of(resumed))
        for old in self._archive.without_model():
            self._owed_models[old.path.name] = Standing.of(old), [old.path.with_suffix(".onnx")]
        keeps_engine = not spec.depends_on_engine or spec.package.engine == stored.package.engine
        suits_package = keeps_engine and not spec.reorders_images_of(stored)
        lessons = sum(self._run.curriculum.lessons.values())
        if best := self._archive.read_best(lessons, suits_package=suits_package):
            self._best = Standing.of(best)
            self._owed_models["best"] = self._best, [self._archive.best_model]
        if spec.depends_on_engine:  # What `corral export --engine` has written is not out of date.
            other: InferenceEngine = (
                "sentis" if stored.package.engine == "barracuda" else "barracuda"
            )
            for kind, (standing, paths) in self._owed_models.items():
                if model := self._export(standing, other):
                    self._owed_models[kind] = standing, [p for p in paths if not _holds(p, model)]

    def _note_checkpoint(self, path: Path, standing: Standing) -> None:
        self._newest, self._owed_models["last"] = path, (standing, self._archive.models_of(path))

    def _write(self, archive: Archive, standing: Standing, is_interim: bool) -> Path:
        metadata = standing.metadata.model_copy(update={"is_interim": is_interim})
        history = [each for each in self._run.history.of(self._name) if each.step <= metadata.step]
        return archive.save(metadata, standing.tensors, history, standing.opponents)

    def _fail(self, failure: str, error: OSError, *, is_last_chance: bool) -> NoReturn:
        """Save in the spare folder, unless the disk is only full and there is time to free it."""
        if error.errno in (errno.ENOSPC, errno.EDQUOT) and not is_last_chance:
            raise CorralError(failure) from None
        try:
            standing, spare = self._standing(), self._run.spare_folder()
            archive = Archive(self._name, self._settings, spare)
            models = [
                (standing, archive.models_of(self._write(archive, standing, is_interim=True)))
            ]
            if best := self._best:
                archive.save_best(best.metadata, best.tensors)
                models.append((best, [archive.best_model]))
            for source, paths in models:
                if (model := self._export(source)) is not None:
                    self._write_model(model, paths)
        except OSError:
            raise CorralError(failure) from None
        raise SavedElsewhereError(f"{failure} It is saved in {spare.path} instead.") from None

    def _export(self, standing: Standing, engine: InferenceEngine | None = None) -> bytes | None:
        """A policy that cannot be exported, as with a plugin's encoder, can still be trained."""
        try:
            return standing.export(engine)
        except Exception as error:
            self._export_error = str(error)
            log.warning(
                "Cannot export %s to ONNX: %s. Training and checkpoints go on.",
                *(self._name, error),
                exc_info=log.isEnabledFor(logging.DEBUG),
            )
        return None

    def _write_model(self, model: bytes, paths: Sequence[Path]) -> None:
        for path in reversed(paths):  # First the one that people give to Unity.
            if not _holds(path, model):
                write_atomically(path, model)
                if path == paths[0]:
                    log.info("Exported %s", path)


def _holds(path: Path, model: bytes) -> bool:
    with suppress(OSError):
        return path.read_bytes() == model
    return False
