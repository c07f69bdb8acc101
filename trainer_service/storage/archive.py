"""One behaviour's checkpoints and models: which to start from, and which to keep."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from trainer_service.config.behavior import BehaviorSettings
from trainer_service.config.run import CheckpointSettings
from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.run_stats import Summary
from trainer_service.storage.checkpoint import (
    Checkpoint,
    read_checkpoint,
    read_newest,
    write_checkpoint,
)
from trainer_service.storage.file_names import read_stems
from trainer_service.storage.metadata import (
    SUFFIX,
    CheckpointMetadata,
    find_checkpoints,
    read_metadata,
)
from trainer_service.storage.mlagents import runs as mlagents
from trainer_service.storage.replacement import set_aside
from trainer_service.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

_KEPT_IN_ANY_CASE = 2  # so that an interim checkpoint has one to fall back on


class Archive:
    """A behaviour's place on the disk.

    Attributes:
        best_model: Where the best checkpoint's model belongs.
        replay: Where its experience is kept, if it is.
        foreign: Where ML-Agents would have left its newest checkpoint.
    """

    def __init__(self, behavior: str, settings: BehaviorSettings, run: RunFolder) -> None:
        """Find the behaviour's place in a run's folder.

        Args:
            behavior: Its name.
            settings: Gives `init_path` and `keep_checkpoints`.
            run: The folder.
        """
        self._behavior, self._settings, self._run = behavior, settings, run
        self._folder, self._model = run.behavior(behavior), run.model(behavior)
        self.best_model = run.model(behavior, best=True)
        self._best = run.best_checkpoint(behavior)
        self.replay = self._folder / "replay.npz"
        self.foreign = self._folder / mlagents.CHECKPOINT

    def initial_checkpoint(self, options: CheckpointSettings) -> Checkpoint | Path | None:
        """Follow `init_path` and `initialize_from`, of which the first is the more specific.

        Args:
            options: Give `initialize_from`, and say whether the run is resumed.

        Returns:
            One of ours, or the file of one of ML-Agents', or None to start from nothing.

        Raises:
            CorralError: They lead to no usable checkpoint, and the behaviour is not merely new.
        """
        path, run = self._settings.init_path, options.initial_run
        if run is not None and (path is None or path.parent == Path()):
            path = run / read_stems(run).get(self._behavior, self._behavior) / (path or "")
        elif path is None:
            return None
        if path.is_file():
            return path if path.suffix == ".pt" else read_checkpoint(path)
        if newest := read_newest(path):
            return newest
        for foreign in path.glob(mlagents.CHECKPOINT):
            return foreign
        if run and self._settings.init_path is None:
            others = ", ".join(_trained_behaviors(run))
            if others or options.resume:  # The source of a resumed run may be long gone.
                why = f"has checkpoints only for {others}" if others else "has no checkpoints now"
                log.warning("%s starts untrained, since %s %s.", self._behavior, run, why)
                return None
        raise CorralError(f"There is no checkpoint for {self._behavior!r} at {path}.")

    def set_models_aside(self) -> None:
        """Keep the models of a behaviour whose checkpoints are gone from being overwritten.

        Raises:
            CorralError: They cannot be moved.
        """
        files = (self._model, self.best_model, self._best, *self._folder.glob("*-[0-9]*.onnx"))
        if found := [file for file in files if file.exists()]:
            try:
                kept = set_aside(found, self._run.path)
            except OSError as error:
                raise CorralError(
                    f"Cannot move the models of {self._behavior!r}: {error}."
                ) from None
            log.warning(
                "%s has models but no checkpoint. They are kept in %s.", self._behavior, kept
            )

    def without_model(self) -> Iterator[Checkpoint]:
        """Read the checkpoints before the newest whose models a full disk has prevented."""
        for path in find_checkpoints(self._folder)[:-1]:
            if not path.with_suffix(".onnx").exists():
                with suppress(CorralError):
                    yield read_checkpoint(path)

    def models_of(self, checkpoint: Path) -> list[Path]:
        """Say where the newest checkpoint's model belongs.

        Args:
            checkpoint: Its file.
        """
        return [checkpoint.with_suffix(".onnx"), self._model]

    def save(
        self,
        metadata: CheckpointMetadata,
        tensors: Mapping[str, Array],
        history: Sequence[Summary],
        opponents: Mapping[int, bytes],
    ) -> Path:
        """Write a checkpoint, delete what is too old, and return the checkpoint's file.

        Args:
            metadata: As in `Checkpoint`.
            tensors: The same.
            history: The same.
            opponents: The same.

        Raises:
            OSError: It could not be written. Earlier ones are intact.
        """
        path = self._folder / f"{self._behavior}-{metadata.step}{SUFFIX}"
        if path.exists() and not _is_interim(path):  # What replaces a lasting one lasts too.
            metadata = metadata.model_copy(update={"is_interim": False})
        write_checkpoint(Checkpoint(path, metadata, tensors, history, opponents))
        for old in self._outdated():
            old.with_suffix(".onnx").unlink(missing_ok=True)
            old.unlink()
        return path

    def save_best(self, metadata: CheckpointMetadata, tensors: Mapping[str, Array]) -> None:
        """Replace the best checkpoint, which nothing else deletes.

        Args:
            metadata: With its merit.
            tensors: As in `Checkpoint`.

        Raises:
            OSError: It could not be written. The earlier one is intact.
        """
        write_checkpoint(Checkpoint(self._best, metadata, tensors))

    def read_best(self, lessons: int, *, suits_package: bool) -> Checkpoint | None:
        """Read the best checkpoint, or set it aside with its model if it is no measure now.

        Args:
            lessons: How many the run has completed.
            suits_package: False if its model would be wrong in the player's Unity package.
        """
        with suppress(CorralError, OSError):
            best = read_checkpoint(self._best)
            metadata = best.metadata
            is_same_score = bool(metadata.settings["self_play"]) == bool(self._settings.self_play)
            if (
                metadata.merit
                and metadata.merit.lessons <= lessons
                and is_same_score
                and suits_package
            ):
                return best
            kept = self._best.replace(
                self._best.with_stem(f"{self._behavior}-{metadata.step}-best")
            )
            log.info("The best model so far was judged otherwise. It is kept as %s.", kept)
            self.best_model.replace(kept.with_suffix(".onnx"))
        return None

    def _outdated(self) -> set[Path]:
        """Interim checkpoints do not count towards `keep_checkpoints`, or they would oust all."""
        found, keep = find_checkpoints(self._folder), self._settings.keep_checkpoints
        interim = set(filter(_is_interim, found))
        lasting = [path for path in found if path not in interim]
        too_old = lasting[:-keep] if keep > 0 else []
        return interim.difference(found[-_KEPT_IN_ANY_CASE:]).union(too_old)


def _trained_behaviors(run: Path) -> list[str]:
    folders = sorted(run.glob("*/"))
    return [f.name for f in folders if find_checkpoints(f) or (f / mlagents.CHECKPOINT).exists()]


def _is_interim(path: Path) -> bool:
    with suppress(CorralError):
        return read_metadata(path).is_interim
    return False
