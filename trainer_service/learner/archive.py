"""One behaviour's checkpoints and models: which to start from, and which to keep."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from trainer_service.config.behavior import BehaviorSettings
from trainer_service.config.run import CheckpointSettings
from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.files import write_atomically
from trainer_service.core.run_stats import Summary
from trainer_service.core.specs import BehaviorSpec
from trainer_service.learner.checkpoint import (
    Checkpoint,
    read_checkpoint,
    read_newest,
    write_checkpoint,
)
from trainer_service.learner.description import (
    SUFFIX,
    Description,
    Merit,
    find_checkpoints,
    read_description,
)
from trainer_service.learner.mlagents import runs as mlagents
from trainer_service.learner.run_folder import RunFolder

log = logging.getLogger(__name__)

_KEPT_IN_ANY_CASE = 2  # so that an interim checkpoint has one to fall back on


class Archive:
    """A behaviour's place on the disk.

    Attributes:
        replay: Where its experience is kept, if it is.
        foreign: Where ML-Agents would have left its newest checkpoint.
    """

    def __init__(
        self, behavior: str, settings: BehaviorSettings, options: CheckpointSettings
    ) -> None:
        """Find the behaviour's place in the run's folder.

        Args:
            behavior: Its name.
            settings: Gives `init_path` and `keep_checkpoints`.
            options: Names the run, and says what it starts from.
        """
        run = RunFolder(options.results_dir, options.run_id)
        self._behavior, self._settings, self._options = behavior, settings, options
        self._folder, self._model = run.behavior(behavior), run.model(behavior)
        self._best_model = run.model(behavior, best=True)
        self._best = run.best_checkpoint(behavior)
        self.replay = self._folder / "replay.npz"
        self.foreign = self._folder / mlagents.CHECKPOINT

    def initial_checkpoint(self) -> Checkpoint | Path | None:
        """Follow `init_path` and `initialize_from`, of which the first is the more specific.

        Returns:
            One of ours, or the file of one of ML-Agents', or None to start from nothing.

        Raises:
            CorralError: They lead to no usable checkpoint.
        """
        path, run = self._settings.init_path, self._options.initial_run
        if run is not None and (path is None or path.parent == Path()):
            path = run / self._behavior / (path or "")
        elif path is None:
            return None
        if path.is_file():
            return path if path.suffix == ".pt" else read_checkpoint(path)
        if newest := read_newest(path):
            return newest
        for foreign in path.glob(mlagents.CHECKPOINT):
            return foreign
        raise CorralError(f"There is no checkpoint for {self._behavior!r} at {path}.")

    def save(
        self,
        description: Description,
        tensors: Mapping[str, Array],
        history: Sequence[Summary],
        opponents: Mapping[int, bytes],
    ) -> list[Path]:
        """Write a checkpoint, then delete what is too old.

        Args:
            description: As in `Checkpoint`.
            tensors: The same.
            history: The same.
            opponents: The same.

        Returns:
            Where its model belongs.

        Raises:
            OSError: It could not be written. Earlier ones are intact.
        """
        path = self._folder / f"{self._behavior}-{description.step}{SUFFIX}"
        write_checkpoint(Checkpoint(path, description, tensors, history, opponents))
        for old in self._outdated():
            old.with_suffix(".onnx").unlink(missing_ok=True)
            old.unlink()
        return [path.with_suffix(".onnx"), self._model]

    def save_best(self, description: Description, tensors: Mapping[str, Array]) -> list[Path]:
        """Replace the best checkpoint, which nothing else deletes, and return its model's place.

        Args:
            description: With its merit.
            tensors: As in `Checkpoint`.

        Raises:
            OSError: It could not be written. The earlier one is intact.
        """
        write_checkpoint(Checkpoint(self._best, description, tensors))
        return [self._best_model]

    def best_merit(self, spec: BehaviorSpec, lessons: int) -> Merit | None:
        """Return that of the best checkpoint on the disk, or set one aside that is no measure now.

        Args:
            spec: The behaviour as it is now.
            lessons: How many the run has completed.
        """
        with suppress(CorralError, OSError):
            about = read_description(self._best)
            is_same_score = bool(about.settings["self_play"]) == bool(self._settings.self_play)
            is_same_engine = about.spec.package.engine == spec.package.engine
            suits_package = (is_same_engine or not spec.depends_on_engine) and (
                not spec.reorders_images_of(about.spec)
            )
            if about.merit and about.merit.lessons <= lessons and is_same_score and suits_package:
                return about.merit
            kept = self._best.replace(self._best.with_stem(f"{self._behavior}-{about.step}-best"))
            log.info("The best model so far was judged otherwise. It is kept as %s.", kept)
        return None

    def export(self, make_model: Callable[[], bytes], paths: Sequence[Path] = ()) -> None:
        """Write a model. A failure is only a warning, since the checkpoints lose nothing by it.

        Args:
            make_model: Exports the policy.
            paths: Where to write it. With none, this only tries the export.
        """
        try:
            model = make_model()
            for path in paths:
                write_atomically(path, model)
        except Exception as error:
            log.warning(
                "Cannot export %s to ONNX: %s. Training and checkpoints go on.",
                self._behavior,
                error,
                exc_info=log.isEnabledFor(logging.DEBUG),
            )
        else:
            if paths:
                log.info("Exported %s", paths[0])

    def _outdated(self) -> set[Path]:
        """Interim checkpoints do not count towards `keep_checkpoints`, or they would oust all."""
        found, keep = find_checkpoints(self._folder), self._settings.keep_checkpoints
        interim = set(filter(_is_interim, found))
        lasting = [path for path in found if path not in interim]
        too_old = lasting[:-keep] if keep > 0 else []
        return interim.difference(found[-_KEPT_IN_ANY_CASE:]).union(too_old)


def _is_interim(path: Path) -> bool:
    with suppress(CorralError):
        return read_description(path).is_interim
    return False
