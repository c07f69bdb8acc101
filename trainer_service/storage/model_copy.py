"""`--export-to`: keeping a copy of a behaviour's newest model in another folder."""

import logging
import shutil
from pathlib import Path

from trainer_service.core.errors import CorralError
from trainer_service.core.files import write_atomically
from trainer_service.core.logs import Throttle
from trainer_service.storage.replacement import EARLIER
from trainer_service.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


class ModelCopy:
    """The file is replaced in place, so Unity's `.meta` file and the references to it stay."""

    def __init__(self, path: Path, folder: RunFolder) -> None:
        self._path, self._backup = path, folder.path / EARLIER / "export-to" / path.name
        self._unwritten: bytes | None = None
        self._has_written, self._warnings = False, Throttle()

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
            if not self._has_written and self._path.is_file() and not self._backup.exists():
                self._backup.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self._path, self._backup)
            write_atomically(self._path, self._unwritten)
        except OSError as error:
            raise CorralError(f"Cannot bring {self._path} up to date: {error}.") from None
        self._unwritten, self._has_written = None, True
        log.info("Exported %s", self._path)
