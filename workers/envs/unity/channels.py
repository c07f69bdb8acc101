"""Side channels that other packages add."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar
from uuid import UUID

from trainer_service.core import plugins
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import PlayerStat
from trainer_service.messages.side_channels import frame, payloads_of


class SideChannel:
    """The other end of a `SideChannel` in Unity. Each start of each player gets a new one."""

    channel_id: ClassVar[UUID]
    """Its `ChannelId` there."""

    def __init__(self, player: int) -> None:
        """Begin. A subclass may take keyword arguments, which the configuration gives.

        Args:
            player: Its number.
        """
        self.player = player

    def receive(self, payload: bytes) -> Mapping[str, float] | None:
        """Take one message from the player, and perhaps return statistics by TensorBoard tag.

        Args:
            payload: As its `OutgoingMessage` was written.
        """
        return None

    def outgoing(self) -> Iterable[bytes]:
        """Give the messages to send now. It is asked before the first step, and at every other."""
        return ()


class Channels:
    """All of one player's. What they raise is put down to them."""

    def __init__(self, wanted: Mapping[str, Mapping[str, Any]], player: int) -> None:
        """Make them.

        Args:
            wanted: `side_channels`: each one's options, by its name.
            player: Its number.

        Raises:
            CorralError: One is not installed, or cannot be made.
        """
        self._by_name: dict[str, SideChannel] = {
            name: plugins.SIDE_CHANNELS.make(name, player, **options)
            for name, options in wanted.items()
        }

    def __len__(self) -> int:
        return len(self._by_name)

    def receive(self, data: bytes) -> Iterator[PlayerStat]:
        """Hand each its messages, and yield their statistics.

        Args:
            data: The frames of all channels.
        """
        for name, channel in self._by_name.items():
            with _blaming(name):
                for payload in payloads_of(channel.channel_id.bytes_le, data):
                    stats = (channel.receive(payload) or {}).items()
                    yield from (PlayerStat(str(tag), float(value)) for tag, value in stats)

    def outgoing(self) -> bytes:
        """Frame what they have to say."""
        frames = []
        for name, channel in self._by_name.items():
            with _blaming(name):
                frames.append(frame(channel.channel_id.bytes_le, channel.outgoing()))
        return b"".join(frames)


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CorralError(f"The side channel {name!r} failed: {error!r}.") from None
