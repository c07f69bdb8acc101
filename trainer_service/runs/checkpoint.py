"""The checkpoint format: one safetensors file, with JSON and a checksum in its header."""

import logging
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from pydantic import TypeAdapter

from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.output.files import write_atomically
from trainer_service.core.stats.run_stats import Summary
from trainer_service.runs.metadata import (
    FORMAT_VERSION,
    HEADER_KEY,
    CheckpointMetadata,
    DamagedCheckpointError,
    find_checkpoints,
    open_checkpoint,
    parse_metadata,
)
from trainer_service.runs.older_formats import upgrade_tensors

log = logging.getLogger(__name__)

_HISTORY_KEY = "history"
_CHECKSUM_KEY = "crc32"
_OPPONENT_PREFIX = "opponents."
_EVIDENCE_PREFIX = "evidence."
_MAX_HISTORY_BYTES = 16 << 20  # safetensors reads headers of up to 100 MB.
_SUMMARIES = TypeAdapter(Sequence[Summary])


class Checkpoint(NamedTuple):
    """Everything that a behaviour resumes from, in memory.

    Attributes:
        tensors: The optimizer's whole state, by name.
        history: The behaviour's summaries, oldest first.
        opponents: Under self-play, the serialised weights of each snapshot, by number.
        evidence: What the sensors, actions and rewards have been like, by name.
    """

    path: Path
    metadata: CheckpointMetadata
    tensors: Mapping[str, Array]
    history: Sequence[Summary] = ()
    opponents: Mapping[int, bytes] = {}
    evidence: Mapping[str, Array] = {}


def write_checkpoint(checkpoint: Checkpoint) -> None:
    """Write atomically, leaving out the oldest summaries if the history is very large."""
    metadata = checkpoint.metadata
    if metadata.format_version < FORMAT_VERSION:  # Reading the file has upgraded its fields.
        metadata = metadata.model_copy(update={"format_version": FORMAT_VERSION})
    tensors = _gather_tensors(checkpoint)
    header = {
        HEADER_KEY: metadata.model_dump_json(),
        _HISTORY_KEY: _dump_history(checkpoint.history),
    }
    header[_CHECKSUM_KEY] = _checksum(header, tensors)
    write_atomically(checkpoint.path, safetensors.numpy.save(tensors, header))


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a whole file and verify its checksum.

    Raises:
        CorralError: The file is missing, damaged, or of a newer format.
    """
    with open_checkpoint(path) as file:
        header = file.metadata() or {}
        names = file.keys()
        tensors = {name: file.get_tensor(name) for name in names}
    checksum = header.pop(_CHECKSUM_KEY, None)
    if checksum is None:
        parse_metadata(path, header)  # Raises a clearer error if corral did not write the file.
    if checksum != _checksum(header, tensors):
        raise DamagedCheckpointError(f"The checkpoint {path} is damaged: its checksum is wrong.")
    metadata = parse_metadata(path, header)
    upgrade_tensors(tensors)
    snapshots: defaultdict[int, dict[str, Array]] = defaultdict(dict)
    for name, array in _pop_prefixed(tensors, _OPPONENT_PREFIX).items():
        number, _, tensor_name = name.partition(".")
        snapshots[int(number)][tensor_name] = array
    opponents = {number: safetensors.numpy.save(arrays) for number, arrays in snapshots.items()}
    evidence = _pop_prefixed(tensors, _EVIDENCE_PREFIX)
    history = _SUMMARIES.validate_json(header[_HISTORY_KEY])
    return Checkpoint(path, metadata, tensors, history, opponents, evidence)


def read_newest(folder: Path) -> Checkpoint | None:
    """Read the newest intact checkpoint in a behaviour's folder, warning of damaged ones.

    Raises:
        CorralError: The folder has checkpoints, and all are damaged.
    """
    damage: list[str] = []
    for path in reversed(find_checkpoints(folder)):
        try:
            checkpoint = read_checkpoint(path)
        except DamagedCheckpointError as error:
            damage.append(str(error))
            continue
        if damage:
            log.warning("%s Using the previous one, %s.", " ".join(damage), path.name)
        return checkpoint
    if damage:
        raise CorralError(f"{' '.join(damage)} There is no earlier checkpoint.")
    return None


def _gather_tensors(checkpoint: Checkpoint) -> dict[str, Array]:
    """Name all of a checkpoint's arrays as the file does."""
    tensors = dict(checkpoint.tensors)
    for name, array in checkpoint.evidence.items():
        tensors[_EVIDENCE_PREFIX + name] = array
    for number, weights in checkpoint.opponents.items():
        for name, array in safetensors.numpy.load(weights).items():
            tensors[f"{_OPPONENT_PREFIX}{number}.{name}"] = array
    # safetensors writes an array's memory as it lies, and would scramble any other order.
    return {name: np.asarray(array, order="C") for name, array in tensors.items()}


def _pop_prefixed(tensors: dict[str, Array], prefix: str) -> dict[str, Array]:
    """Remove the tensors whose names have a prefix, and return them without that prefix."""
    names = [name for name in tensors if name.startswith(prefix)]
    return {name.removeprefix(prefix): tensors.pop(name) for name in names}


def _dump_history(history: Sequence[Summary]) -> str:
    dumped = _SUMMARIES.dump_json(history)
    while len(dumped) > _MAX_HISTORY_BYTES:
        history = history[len(history) // 4 + 1 :]
        dumped = _SUMMARIES.dump_json(history)
    return dumped.decode()


def _checksum(header: Mapping[str, str], tensors: Mapping[str, Array]) -> str:
    total = 0
    for key, text in sorted(header.items()):
        total = zlib.crc32(f"{key}{text}".encode(), total)
    for name in sorted(tensors):
        total = zlib.crc32(name.encode(), total)
        total = zlib.crc32(tensors[name].tobytes(), total)
    return f"{total:08x}"
