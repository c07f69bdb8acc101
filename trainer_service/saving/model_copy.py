"""`--export-to`: keeping a copy of a behaviour's newest model in another folder."""

import logging
from contextlib import suppress
from itertools import count
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from trainer_service.core.errors import CorralError
from trainer_service.core.files import write_atomically
from trainer_service.core.logs import Throttle
from trainer_service.policy.export.model_info import ModelInfo
from trainer_service.runs.replacement import EARLIER
from trainer_service.runs.run_folder import RunFolder

log = logging.getLogger(__name__)


class ModelCopy:
    """The file is replaced in place, so Unity's `.meta` file and the references to it stay."""

    def __init__(self, path: Path, folder: RunFolder) -> None:
        self._path, self._folder, self._warnings = path, folder, Throttle()
        self._unwritten: bytes | None = None

    def update(self, model: bytes) -> None:
        """Only warn of a failure, since the run's own folder has the model."""
        self._unwritten = model
        try:
            self.flush()
        except CorralError as error:
            if self._warnings.is_due():
                log.warning("%s It will be tried again at the next save.", error)

    def flush(self) -> None:
        """Write the model if that has failed before, or raise `CorralError`."""
        if self._unwritten is None:
            return
        try:
            if self._path.is_file() and not self._is_of_this_run(old := self._path.read_bytes()):
                folders = (self._folder.path / EARLIER / f"export-to-{n}" for n in count(1))
                backup = next(p for f in folders if not (p := f / self._path.name).exists())
                write_atomically(backup, old)
            write_atomically(self._path, self._unwritten)
        except OSError as error:
            raise CorralError(f"Cannot bring {self._path} up to date: {error}.") from None
        self._unwritten = None
        log.info("Exported %s", self._path)

    def _is_of_this_run(self, model: bytes) -> bool:
        with suppress(DecodeError):
            return ModelInfo.read_from(onnx.load_from_string(model)).run == self._folder.path.name
        return False
