"""A side channel: `env_settings: {side_channels: {float_properties: {wind: 2.5}}}`."""

import struct
from collections.abc import Iterator
from uuid import UUID

from typing_extensions import override

from corral.plugins import SideChannel


class FloatProperties(SideChannel):
    """Talks to Unity's `FloatPropertiesChannel`. Values set by the scene go to TensorBoard."""

    channel_id = UUID("60ccf7d0-4f7e-11ea-b238-784f4387d1f7")

    def __init__(self, player: int, **properties: float) -> None:
        """Queue the properties, whose names must be ASCII, for player number `player`."""
        super().__init__(player)
        self._unsent = properties

    @override
    def receive(self, payload: bytes) -> dict[str, float]:
        (length,) = struct.unpack_from("<i", payload)
        name, value = struct.unpack_from(f"<4x{length}sf", payload)
        return {f"Properties/{name.decode('ascii')}": value}

    @override
    def outgoing(self) -> Iterator[bytes]:
        while self._unsent:
            name, value = self._unsent.popitem()
            yield struct.pack(f"<i{len(name)}sf", len(name), name.encode("ascii"), value)
