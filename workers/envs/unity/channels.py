"""Side channels that plugins add."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar
from uuid import UUID

from trainer_service.core import plugins
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import PlayerStat
from trainer_service.messages.side_channels import frame, read_payloads


class SideChannel:
    """The Python end of a Unity `SideChannel`. Each start of each player gets a new instance."""

    channel_id: ClassVar[UUID]
    """The channel's `ChannelId` in Unity."""

    def __init__(self, player: int = 0) -> None:
        """Take the player's number. A subclass may add keyword arguments from the configuration."""
        self.player = player

    def receive(self, payload: bytes) -> Mapping[str, float] | None:
        """Handle one message from the player, and optionally return stats by TensorBoard tag.

        Args:
            payload: The bytes of Unity's `OutgoingMessage`.
        """
        return None

    def outgoing(self) -> Iterable[bytes]:
        """Return the messages to send now. Called before the first step and at every later step."""
        return ()


class SideChannels:
    """One player's side channels. An exception becomes a `CorralError` that names the channel."""

    def __init__(
        self,
        options_by_name: Mapping[str, Mapping[str, Any]],
        player: int,
        ready: Iterable[SideChannel] = (),
    ) -> None:
        """Create the channels of `env_settings.side_channels`, and add any that are `ready`.

        Raises:
            CorralError: A channel is not installed, or cannot be created.
        """
        self._by_name: dict[str, SideChannel] = {
            name: plugins.SIDE_CHANNELS.make(name, player, **options)
            for name, options in options_by_name.items()
        }
        for channel in ready:
            self._by_name[f"{type(channel).__name__} {channel.channel_id}"] = channel

    def __len__(self) -> int:
        return len(self._by_name)

    def receive(self, data: bytes) -> Iterator[PlayerStat]:
        """Pass each channel its messages from the framed `data`, and yield the resulting stats."""
        for name, channel in self._by_name.items():
            with _wrapping_errors(name):
                for payload in read_payloads(channel.channel_id.bytes_le, data):
                    stats = channel.receive(payload) or {}
                    for tag, value in stats.items():
                        yield PlayerStat(str(tag), float(value))

    def outgoing(self) -> bytes:
        """Return every channel's outgoing messages, framed."""
        frames = []
        for name, channel in self._by_name.items():
            with _wrapping_errors(name):
                frames.append(frame(channel.channel_id.bytes_le, channel.outgoing()))
        return b"".join(frames)


@contextmanager
def _wrapping_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CorralError(f"The side channel {name!r} failed: {error!r}.") from None
