"""`--export-to`: keeping a copy of a behaviour's newest model in another folder."""

import logging
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple, Self

import onnx
from google.protobuf.message import DecodeError

from trainer_service.core.errors import CorralError
from trainer_service.core.output.files import write_atomically
from trainer_service.core.output.logs import Throttle
from trainer_service.policy.export.model_info import ModelInfo
from trainer_service.runs.replacement import EARLIER
from trainer_service.runs.run_folder import RunFolder

log = logging.getLogger(__name__)

_MIN_LOSS = 0.1  # of a score's size. With thousands of episodes, even a tiny loss is significant.


class _Model(NamedTuple):
    content: bytes
    info: ModelInfo

    @classmethod
    def of(cls, content: bytes) -> Self:
        with suppress(DecodeError):
            return cls(content, ModelInfo.read_from(onnx.load_from_string(content)))
        return cls(content, ModelInfo())


class ModelCopy:
    """The file is replaced in place, so Unity's `.meta` file and the references to it stay.

    The old model is first copied to the run's folder if the run could not make it again, or if the
    new model is clearly worse.
    """

    def __init__(self, path: Path, folder: RunFolder) -> None:
        self._path = path
        self._folder = folder
        self._warnings = Throttle()
        self._unwritten: bytes | None = None
        # A slow decline is clear only against the strongest model that the file has held.
        self._strongest: _Model | None = None

    def update(self, model: bytes) -> None:
        """Only warn of a failure, since the run's own folder has the model."""
        self._unwritten = model
        try:
            self.flush()
        except CorralError as error:
            if self._warnings.is_due():
                log.warning("%s The copy will be tried again at the next save.", error)

    def flush(self) -> None:
        """Write the newest model if it is still unwritten, or raise `CorralError`."""
        if self._unwritten is None:
            return
        try:
            old = self._path.read_bytes() if self._path.is_file() else None
            if old is not None and old != self._unwritten:
                self._preserve(_Model.of(old), _Model.of(self._unwritten).info)
            write_atomically(self._path, self._unwritten)
        except OSError as error:
            raise CorralError(f"Cannot bring {self._path} up to date: {error}.") from None
        self._unwritten = None
        log.info("Exported %s", self._path)

    def _preserve(self, old: _Model, new: ModelInfo) -> None:
        is_same_run = new.run_uuid is not None and old.info.run_uuid == new.run_uuid
        is_ancestor = is_same_run and (old.info.step or 0) <= (new.step or 0)
        if is_ancestor and self._strongest and _is_higher(self._strongest.info, old.info):
            old = self._strongest
        if loss := _describe_loss(old.info, new):
            backup = self._back_up(old)
            log.warning(
                "%s is replaced by %s. The earlier model is kept as %s.", self._path, loss, backup
            )
        elif not is_ancestor:
            backup = self._back_up(old)
            log.info("The earlier %s is kept as %s.", self._path, backup)
        self._strongest = old if is_ancestor and not loss else None

    def _back_up(self, model: _Model) -> Path:
        folders = (self._folder.path / EARLIER / f"export-to-{number}" for number in count(1))
        paths = (folder / self._path.name for folder in folders)
        backup = next(path for path in paths if not path.exists())
        write_atomically(backup, model.content)
        return backup


def _are_comparable(first: ModelInfo, second: ModelInfo) -> bool:
    """Scores depend on the lesson and on steered parameters, and ratings on the opponents."""
    has_rating = first.is_score_rating or second.is_score_rating
    if has_rating and first.run_uuid != second.run_uuid:
        return False
    return first.lessons == second.lessons and first.weights == second.weights


def _is_higher(first: ModelInfo, second: ModelInfo) -> bool:
    if first.score is None or second.score is None:
        return False
    return _are_comparable(first, second) and first.score > second.score


def _describe_loss(old: ModelInfo, new: ModelInfo) -> str:
    """Say how the new model is worse than the old, or return "" unless it clearly is."""
    before = old.full_score
    after = new.full_score
    if before is None or not _are_comparable(old, new):
        return ""
    if after is None:
        return f"a model that has no score yet, where an earlier one scored {before.mean:.4g}"
    least_loss = 0.0 if old.is_score_rating else _MIN_LOSS * abs(before.mean)
    if after.is_clearly_below(before) and before.mean - after.mean > least_loss:
        return f"a worse model: it scores {after.mean:.4g}, and an earlier one {before.mean:.4g}"
    return ""
