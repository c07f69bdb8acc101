"""One behaviour's checkpoints and models: which to start from, and which to keep."""

import logging
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from trainer_service.config.behavior import BehaviorSettings
from trainer_service.config.run import CheckpointSettings
from trainer_service.core.errors import CorralError
from trainer_service.learner.checkpoint import load_checkpoint, write_checkpoint
from trainer_service.learner.description import SUFFIX, Description, find_checkpoints
from trainer_service.learner.run_folder import RunFolder, write_atomically
from trainer_service.policy.export import export_onnx
from trainer_service.policy.policy import Policy

log = logging.getLogger(__name__)


class Archive:
    """Restores a behaviour and saves it."""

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

    def restore(self, state: Mapping[str, Tensor]) -> Description | None:
        """Load what the run starts from, if anything.

        Args:
            state: The optimizer's tensors, to be filled.

        Returns:
            The run's own checkpoint, if it resumes from one. Another run's gives only weights.
        """
        name = self._behavior
        if self._options.resume and (own := find_checkpoints(self._folder)):
            description = load_checkpoint(own[-1], state, whole_policy=True)
            log.info("Resuming %s from step %d.", name, description.step)
            return description
        if source := self._initial_checkpoint():
            load_checkpoint(source, state, whole_policy=False)
            log.info("Initializing %s from %s.", name, source)
        elif self._options.resume or self._options.inference:
            log.warning("%s has no checkpoint, so it starts untrained.", name)
        return None

    def save(self, description: Description, state: Mapping[str, Tensor], policy: Policy) -> None:
        """Write a checkpoint, then the model, then delete what is too old.

        Args:
            description: Of the checkpoint.
            state: The optimizer's tensors.
            policy: To be exported.

        Raises:
            OSError: The checkpoint could not be written. Earlier ones are intact.
        """
        path = self._folder / f"{self._behavior}-{description.step}{SUFFIX}"
        write_checkpoint(path, description, state)
        self.export(policy, path.with_suffix(".onnx"), self._model)
        if (keep := self._settings.keep_checkpoints) > 0:
            for old in find_checkpoints(self._folder)[:-keep]:
                old.with_suffix(".onnx").unlink(missing_ok=True)
                old.unlink()

    def export(self, policy: Policy, *paths: Path) -> None:
        """Export a policy. A failure is only a warning, since the checkpoints lose nothing by it.

        Args:
            policy: The behaviour's.
            *paths: Where to write it. With none, this only tries the export.
        """
        try:
            model = export_onnx(policy)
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

    def _initial_checkpoint(self) -> Path | None:
        """Follow `init_path` and `initialize_from`, of which the first is the more specific."""
        path, run = self._settings.init_path, self._options.initial_run
        if run is not None and (path is None or path.parent == Path()):
            path = run / self._behavior / (path or "")
        elif path is None:
            return None
        if path.is_file():
            return path
        if found := find_checkpoints(path) or list(path.glob("checkpoint.pt")):
            return found[-1]
        raise CorralError(f"There is no checkpoint for {self._behavior!r} at {path}.")
