"""The parser for one `.demo` file, as Unity's Demonstration Recorder writes it."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message
from google.protobuf.proto import parse_length_prefixed

from trainer_service.core.arrays import Floats, Ints
from trainer_service.core.errors import CorralError
from trainer_service.core.simulation import Actions
from trainer_service.core.specs import ActionSpec
from trainer_service.core.unity_package import ImageOrder, UnityPackage
from trainer_service.messages.agents import AgentReader, action_spec
from trainer_service.messages.generated import exchange_pb2 as pb

MAX_BYTES = 2 << 30
_HEADER_BYTES = 33
_GIT_LFS_POINTER = b"version https://git-lfs"

_Message = TypeVar("_Message", bound=Message)


@dataclass(frozen=True)
class Recording:
    """One agent's records. Each record was written before the agent chose its next action.

    Attributes:
        header: The totals that Unity wrote when it closed the file.
        behavior: The Behavior Name, without a team.
        actions: The actions declared in Behavior Parameters. An actuator component records more.
        records: The complete records. A truncated one is dropped.
    """

    path: Path
    header: pb.DemoHeader
    behavior: str
    actions: ActionSpec
    records: list[pb.DemoRecord]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Parse a file up to its last complete record, without decoding observations.

        Raises:
            CorralError: The file cannot be read, or is not in a supported format.
        """
        try:
            if path.stat().st_size > MAX_BYTES:
                raise CorralError(f"{path} is larger than 2 GiB. Record several shorter ones.")
            content = path.read_bytes()
        except OSError as error:
            raise CorralError(f"Cannot read the demonstration {path}: {error.strerror}.") from None
        if content.startswith(_GIT_LFS_POINTER):
            raise CorralError(f"{path} only points to a file in Git LFS. Run `git lfs pull`.")
        header = _read_message(pb.DemoHeader, io.BytesIO(content[:_HEADER_BYTES]))
        if content and (header is None or header.api_version not in (0, 1)):
            raise CorralError(f"{path} is not a demonstration recorded by Unity ML-Agents.")
        header, stream = header or pb.DemoHeader(), io.BytesIO(content)
        stream.seek(_HEADER_BYTES)
        brain = _read_message(pb.Brain, stream) or pb.Brain()

        # The count must end the loop, since Unity leaves stray bytes after the last record.
        records: list[pb.DemoRecord] = []
        while len(records) < header.records or not header.records:
            record = _read_message(pb.DemoRecord, stream)
            if record is None or not record.info.observations:
                break
            records.append(record)
        if brain.legacy_stacked_vectors and not records:
            raise CorralError(
                f"{path} has the layout of ML-Agents 0.11 and older (2019), which ML-Agents itself "
                "stopped reading in 0.12. Record it again."
            )
        if len(records) < header.records and any(_is_legacy(each.action) for each in records):
            # Only the last record of a complete file shows whether the file was converted from the
            # 2019 layout: see `recorded_actions`. A recorder crash does not get here, since it
            # leaves the header's count at 0, and Unity never writes a converted file.
            raise CorralError(
                f"{path} was cut short after {len(records):,} of {header.records:,} records. In a "
                "file this old, only the last record tells which observation each action belongs "
                "to. Copy the whole file again."
            )
        return cls(path, header, brain.name.partition("?team=")[0], action_spec(brain), records)

    @property
    def warning(self) -> str | None:
        """A warning if the file is empty or truncated, and otherwise None."""
        count = len(self.records)
        if not len(self.steps):
            return f"{self.path} holds no steps."
        if count == self.header.records:
            return None
        expected = f" of {self.header.records:,}" if self.header.records else ""
        return f"{self.path} was cut short, as by a crash, after {count:,}{expected} records."

    @property
    def steps(self) -> Ints:
        """The indices of the records at which the agent acted, and which have a next record."""
        return np.flatnonzero([not record.info.done for record in self.records[:-1]])

    def reader(self, order: ImageOrder) -> AgentReader:
        """Make a decoder for the records' observations and rewards. There must be a record.

        Args:
            order: The layout of uncompressed images. A recording does not name its package version.
        """
        package = UnityPackage(image_order_override=order)
        return AgentReader(self.behavior, self.actions, self.records[0].info, package)

    def recorded_actions(self) -> Actions:
        """Return the action taken at each of `steps`, as the agent received it.

        Raises:
            CorralError: The actions are not all of one size.
        """
        # A record holds the action that led to its observation. In files converted from the 2019
        # layout it holds the action that followed, so their last record has no action.
        delay = 1 if self.records[-1].action.ByteSize() else 0
        rows = [self._action(self.records[step + delay].action) for step in self.steps]
        try:
            continuous, discrete = map(np.stack, zip(*rows, strict=True))
        except ValueError:
            raise CorralError("Its records have actions of different sizes.") from None
        return Actions(continuous, discrete)

    def _action(self, action: pb.AgentAction) -> tuple[Floats, Ints]:
        continuous, discrete = _floats(action.continuous), np.array(action.discrete, np.int32)
        if not _is_legacy(action):
            return continuous, discrete
        if self.actions.continuous_size:
            return _floats(action.legacy), discrete
        return continuous, _floats(action.legacy).astype(np.int32)


def _is_legacy(action: pb.AgentAction) -> bool:
    return bool(action.legacy) and not (action.continuous or action.discrete)


def _floats(packed: bytes) -> Floats:
    return np.frombuffer(packed, "<f4", len(packed) // 4)


def _read_message(kind: type[_Message], stream: io.BytesIO) -> _Message | None:
    """Read one length-prefixed message, or return None if the file ends or is damaged."""
    try:
        return parse_length_prefixed(kind, stream)
    except (DecodeError, ValueError, OverflowError):
        return None
