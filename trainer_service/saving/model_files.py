"""Writing one behaviour's ONNX models, each some time after its checkpoint."""

import logging
from contextlib import suppress
from pathlib import Path

from trainer_service.core.errors import CorralError
from trainer_service.core.output.files import FileInUseError, move, write_atomically
from trainer_service.core.unity_package import InferenceEngine
from trainer_service.runs.checkpoint import Checkpoint
from trainer_service.runs.file_names import newer_model
from trainer_service.saving.export import export_checkpoint
from trainer_service.saving.model_copy import ModelCopy

log = logging.getLogger(__name__)


class ModelFiles:
    """Knows which models are pending, and which are out of date because a write has failed."""

    def __init__(self, behavior: str, main_model: Path, copy: ModelCopy | None) -> None:
        """Start with no model pending.

        Args:
            main_model: The model of the newest policy, which people take to Unity.
            copy: Under `--export-to`, the other place for the main model.
        """
        self._behavior = behavior
        self._main_model = main_model
        self._copy = copy
        self._pending: dict[Path, Checkpoint] = {}  # the source of each model
        self._stale: set[Path] = set()  # the models whose export failed
        self._open: set[Path] = set()  # the models that another program kept from changing
        self._export_error = ""

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    def add(self, model: Path, source: Checkpoint) -> None:
        self._pending[model] = source

    def discard(self, model: Path) -> None:
        self._pending.pop(model, None)

    def keep_exports_for(self, engine: InferenceEngine) -> None:
        """Leave alone each pending model whose file is its checkpoint's export for this engine."""
        for path, source in list(self._pending.items()):
            model = self.try_export(source, engine)
            if model and _has_content(path, model):
                del self._pending[path]

    def write_next(self) -> None:
        """Export one checkpoint, the main model's first, and write all of its pending models.

        Raises:
            OSError: A model could not be written, and is still pending.
        """
        if not self._pending:
            return
        first = self._main_model if self._main_model in self._pending else next(iter(self._pending))
        source = self._pending[first]
        paths = [path for path, checkpoint in self._pending.items() if checkpoint is source]
        model = self.try_export(source)
        for path in paths:
            if model is None:
                self._stale.add(path)
            else:
                self._write(path, model)
                self._stale.discard(path)
                if self._copy and path == self._main_model:
                    self._copy.update(model)
            del self._pending[path]

    def finish(self) -> None:
        """Retry the failed writes at the run's end, or raise `CorralError` if a model is stale."""
        for path in sorted(self._stale):
            if path.exists():
                raise CorralError(f"{path} is out of date: {self._export_error}.")
        for path in sorted(self._open):
            try:
                with suppress(FileNotFoundError):  # The model's checkpoint has been pruned.
                    move(newer_model(path), path)
            except OSError as error:
                raise CorralError(
                    f"{error}, and so is out of date. The current model is {newer_model(path)}."
                ) from None
        if self._copy:
            self._copy.flush()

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
                self._behavior,
                error,
                exc_info=log.isEnabledFor(logging.DEBUG),
            )
        return None

    def _write(self, path: Path, model: bytes) -> None:
        try:
            if not _has_content(path, model):
                write_atomically(path, model)
                if path != self._main_model:
                    log.info("Exported %s", path)
        except FileInUseError as error:
            write_atomically(newer_model(path), model)
            if path not in self._open:
                log.warning("%s. The newer model is %s.", error, newer_model(path))
            self._open.add(path)
        else:
            self._open.discard(path)
            with suppress(OSError):
                newer_model(path).unlink()


def _has_content(path: Path, content: bytes) -> bool:
    with suppress(OSError):
        return path.read_bytes() == content
    return False
