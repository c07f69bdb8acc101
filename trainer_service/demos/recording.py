"""The parser for one `.demo` file, as Unity's Demonstration Recorder writes it."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress, islice
from pathlib import Path
from typing import BinaryIO, Self, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message
from google.protobuf.proto import parse_length_prefixed

from trainer_service.core.arrays import Bools, Floats, Ints
from trainer_service.core.errors import CorralError
from trainer_service.core.simulation import Actions
from trainer_service.core.specs import ActionSpec
from trainer_service.core.unity_package import ImageOrder, UnityPackage
from trainer_service.messages.agents import AgentReader, action_spec
from trainer_service.messages.generated import exchange_pb2 as pb

MAX_BYTES = 2 << 30
_HEADER_BYTES = 33
_GIT_LFS_POINTER = b"version https://git-lfs"
_RECORDS_PER_CHUNK = 128  # A parsed record takes many times its size in the file.

_Item = TypeVar("_Item")
_Message = TypeVar("_Message", bound=Message)


@dataclass(frozen=True)
class Recording:
    """One agent's records. Each record was written before the agent chose its next action.

    Attributes:
        header: The totals that Unity wrote when it closed the file.
        behavior: The Behavior Name, without a team.
        actions: The actions declared in Behavior Parameters. An actuator component records more.
        is_done: [R] Whether each complete record ends an episode. A cut-off record is dropped.
        has_last_action: Whether the last of those records holds an action.
    """

    path: Path
    header: pb.DemoHeader
    behavior: str
    actions: ActionSpec
    is_done: Bools
    has_last_action: bool

    @classmethod
    def read(cls, path: Path) -> Self:
        """Parse a file up to its last complete record, without decoding observations.

        Raises:
            CorralError: The file cannot be read, or is not in a supported format.
        """
        is_done = bytearray()
        has_last_action = False
        has_legacy_actions = False
        with _open(path) as (header, brain, records):
            for record in records:
                is_done.append(record.info.done)
                has_last_action = bool(record.action.ByteSize())
                has_legacy_actions = has_legacy_actions or _is_legacy(record.action)
        if brain.legacy_stacked_vectors and not is_done:
            raise CorralError(
                f"{path} has the layout of ML-Agents 0.11 and older (2019), which ML-Agents itself "
                "stopped reading in 0.12. Record the demonstration again."
            )
        if len(is_done) < header.records and has_legacy_actions:
            # Only the last record of a complete file shows whether the file was converted from the
            # 2019 layout: see `recorded_actions`. A recorder crash does not get here, since it
            # leaves the header's count at 0, and Unity never writes a converted file.
            raise CorralError(
                f"{path} was cut short after {len(is_done):,} of {header.records:,} records. In a "
                "file this old, only the last record tells which observation each action belongs "
                "to. Copy the whole file again."
            )
        behavior = brain.name.partition("?team=")[0]
        flags = np.frombuffer(is_done, bool)
        return cls(path, header, behavior, action_spec(brain), flags, has_last_action)

    def records(self) -> Iterator[pb.DemoRecord]:
        """Parse the complete records again, one at a time."""
        with _open(self.path) as (_, _, records):
            for _ in self.is_done:
                record = next(records, None)
                if record is None:
                    raise CorralError(f"{self.path} has changed while it was being read.")
                yield record

    @property
    def warning(self) -> str | None:
        """A warning if the file is empty or truncated, and otherwise None."""
        count = len(self.is_done)
        if not len(self.steps):
            return f"{self.path} holds no steps."
        if count == self.header.records:
            return None
        expected = f" of {self.header.records:,}" if self.header.records else ""
        return f"{self.path} was cut short, as by a crash, after {count:,}{expected} records."

    @property
    def steps(self) -> Ints:
        """The indices of the records at which the agent acted, and which have a next record."""
        return np.flatnonzero(~self.is_done[:-1])

    def reader(self, order: ImageOrder) -> AgentReader:
        """Make a decoder for the records' observations and rewards. There must be a record.

        Args:
            order: The layout of uncompressed images. A recording does not name its package version.
        """
        package = UnityPackage(image_order_override=order)
        return AgentReader(self.behavior, self.actions, next(self.records()).info, package)

    def recorded_actions(self) -> Actions:
        """Return the action taken at each of `steps`, as the agent received it.

        Raises:
            CorralError: The actions are not all of one size.
        """
        # A record holds the action that led to its observation. In files converted from the 2019
        # layout it holds the action that followed, so their last record has no action.
        offset = 1 if self.has_last_action else 0
        is_wanted = np.zeros_like(self.is_done)
        is_wanted[self.steps + offset] = True
        actions = (self._action(record.action) for record in compress(self.records(), is_wanted))
        continuous = []
        discrete = []
        try:
            for chunk in in_chunks(actions):
                continuous.append(np.stack([values for values, _ in chunk]))
                discrete.append(np.stack([choices for _, choices in chunk]))
            return Actions(np.concatenate(continuous), np.concatenate(discrete))
        except ValueError:
            raise CorralError("The recording has actions of different sizes.") from None

    def _action(self, action: pb.AgentAction) -> tuple[Floats, Ints]:
        continuous = _floats(action.continuous)
        discrete = np.array(action.discrete, np.int32)
        if not _is_legacy(action):
            return continuous, discrete
        if self.actions.continuous_size:
            return _floats(action.legacy), discrete
        return continuous, _floats(action.legacy).astype(np.int32)


def in_chunks(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    """Group items into lists, so that many records are decoded at once but never all of them."""
    remaining = iter(items)
    while chunk := list(islice(remaining, _RECORDS_PER_CHUNK)):
        yield chunk


@contextmanager
def _open(path: Path) -> Iterator[tuple[pb.DemoHeader, pb.Brain, Iterator[pb.DemoRecord]]]:
    """Read a file's header and behaviour, and give an iterator over its complete records."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise CorralError(f"{path} is larger than 2 GiB. Record several shorter files.")
        with path.open("rb") as file:
            start = file.read(_HEADER_BYTES)
            if start.startswith(_GIT_LFS_POINTER):
                raise CorralError(f"{path} only points to a file in Git LFS. Run `git lfs pull`.")
            header = _read_message(pb.DemoHeader, io.BytesIO(start))
            if start and (header is None or header.api_version not in (0, 1)):
                raise CorralError(f"{path} is not a demonstration recorded by Unity ML-Agents.")
            header = header or pb.DemoHeader()
            brain = _read_message(pb.Brain, file) or pb.Brain()
            # The count must end the records, since Unity leaves stray bytes after the last.
            count = max(0, header.records) if header.records else None
            yield header, brain, islice(_read_records(file), count)
    except OSError as error:
        raise CorralError(f"Cannot read the demonstration {path}: {error.strerror}.") from None


def _read_records(file: BinaryIO) -> Iterator[pb.DemoRecord]:
    while (record := _read_message(pb.DemoRecord, file)) is not None:
        if not record.info.observations:
            return
        yield record


def _is_legacy(action: pb.AgentAction) -> bool:
    return bool(action.legacy) and not (action.continuous or action.discrete)


def _floats(packed: bytes) -> Floats:
    return np.frombuffer(packed, "<f4", len(packed) // 4)


def _read_message(kind: type[_Message], stream: BinaryIO) -> _Message | None:
    """Read one length-prefixed message, or return None if the file ends or is damaged."""
    try:
        return parse_length_prefixed(kind, stream)  # type: ignore[arg-type]
    except (DecodeError, ValueError, OverflowError, MemoryError):  # Damage can be a huge length.
        return None
