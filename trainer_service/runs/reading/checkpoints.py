"""One behaviour's checkpoints in a stored run, and which trainer wrote to their folder last."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trainer_service.core.errors import CorralError
from trainer_service.runs import mlagents
from trainer_service.runs.checkpoint import Checkpoint, read_checkpoint, read_newest
from trainer_service.runs.metadata import (
    SUFFIX,
    CheckpointMetadata,
    find_checkpoints,
    read_metadata,
)


class StoredCheckpoints(NamedTuple):
    """corral's checkpoints count only as long as ML-Agents has not trained the behaviour since.

    Attributes:
        directory: The behaviour's folder, which need not exist.
    """

    behavior: str
    directory: Path

    def newest(self) -> Checkpoint | None:
        checkpoint = read_newest(self.directory)
        if checkpoint is None or self._is_superseded(checkpoint.metadata):
            return None
        return checkpoint

    def newest_metadata(self) -> CheckpointMetadata | None:
        for path in reversed(find_checkpoints(self.directory)):
            with suppress(CorralError):
                metadata = read_metadata(path)
                return None if self._is_superseded(metadata) else metadata
        return None

    def best(self, best_path: Path) -> Checkpoint | None:
        if not best_path.exists() or self.is_trained_by_mlagents():
            return None
        return read_checkpoint(best_path)

    def at_step(self, step: int, best_path: Path) -> Checkpoint:
        stored = _read_intact_metadata([*find_checkpoints(self.directory), best_path])

        def preference(path: Path) -> tuple[bool, int, bool, int]:
            metadata = stored[path]
            is_exact = metadata.step == step
            is_numbered = metadata.rank is None  # as opposed to the best checkpoint
            return is_exact, _due_step(metadata), is_numbered, -metadata.step

        candidates = [path for path, metadata in stored.items() if _due_step(metadata) <= step]
        if not candidates:
            steps = sorted({metadata.step for metadata in stored.values()})
            listed = ", ".join(map(str, steps))
            raise CorralError(
                f"{self.behavior} has no checkpoint up to step {step}. It has {listed}."
            )
        return read_checkpoint(max(candidates, key=preference))

    def policies(self) -> dict[int, Path]:
        stored = _read_intact_metadata(list(self.directory.glob(f"*{SUFFIX}")))
        files = {metadata.step: path for path, metadata in stored.items()}
        for path in self.directory.glob("*.onnx"):
            if match := re.search(r"-(\d+)$", path.stem):
                files[int(match[1])] = path
        return dict(sorted(files.items()))

    def mlagents_checkpoint(self) -> Path | None:
        path = self.directory / mlagents.CHECKPOINT
        return path if path.exists() else None

    def is_trained_by_mlagents(self) -> bool:
        """Whether ML-Agents, and not corral, has trained the behaviour last."""
        return self.mlagents_checkpoint() is not None and self.newest_metadata() is None

    def _is_superseded(self, newest: CheckpointMetadata) -> bool:
        """Whether ML-Agents has saved a checkpoint since corral saved its newest."""
        if newest.mlagents_fingerprint is None:
            return mlagents.newest_step(self.directory) > newest.step
        return mlagents.fingerprint(self.directory) not in ("", newest.mlagents_fingerprint)


def _due_step(metadata: CheckpointMetadata) -> int:
    return metadata.due_step or metadata.step


def _read_intact_metadata(paths: list[Path]) -> dict[Path, CheckpointMetadata]:
    intact = {}
    for path in paths:
        with suppress(CorralError):
            intact[path] = read_metadata(path)
    return intact
