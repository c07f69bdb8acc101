"""Unity's side channels: engine settings and parameters to the player, statistics from it.

Each message is framed with its channel's id and its length. The decoders take the concatenated
frames of all channels, and raise `ProtocolError` for a malformed frame.
"""

import struct
from collections.abc import Iterable, Iterator, Mapping
from uuid import UUID

from trainer_service.core.errors import ProtocolError
from trainer_service.core.protocol import Aggregation, Engine, PlayerStat, Sampler

# The channels' ids, in .NET's byte order.
_ENGINE = UUID("e951342c-4f7e-11ea-b238-784f4387d1f7").bytes_le
_PARAMETERS = UUID("534c891e-810f-11ea-a9d0-822485860400").bytes_le
_STATS = UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520").bytes_le

_FRAME_HEADER = struct.Struct("<16si")
_CONSTANT = 0
_SAMPLER = 1
_SAMPLER_KINDS = ("uniform", "gaussian", "multirangeuniform")


def encode_engine(engine: Engine) -> bytes:
    """Frame the engine settings, except `num_areas`, which is sent in the handshake."""
    settings = (
        struct.pack("<iii", 0, engine.width, engine.height),
        struct.pack("<ii", 1, engine.quality_level),
        struct.pack("<if", 2, engine.time_scale),
        struct.pack("<ii", 3, engine.target_frame_rate),
        struct.pack("<ii", 4, engine.capture_frame_rate),
    )
    return frame(_ENGINE, settings)


def encode_parameters(parameters: Mapping[str, Sampler]) -> bytes:
    """Frame environment parameters, whose names must be ASCII."""
    payloads = (_pack_text(name) + _pack_sampler(sampler) for name, sampler in parameters.items())
    return frame(_PARAMETERS, payloads)


def decode_parameters(data: bytes) -> dict[str, Sampler]:
    """Read the environment parameters, as a player does."""
    parameters = {}
    for payload in read_payloads(_PARAMETERS, data):
        key, body = _split_text(payload)
        if _unpack("<i", body) == (_CONSTANT,):
            parameters[key] = Sampler("constant", _unpack("<4xf", body))
            continue
        seed, number = _unpack("<4xii", body)
        if not 0 <= number < len(_SAMPLER_KINDS):
            raise ProtocolError(f"The parameter {key!r} has the unknown sampler {number}.")
        kind = _SAMPLER_KINDS[int(number)]
        # The values follow three integers, or four if the payload also gives their count.
        numbers = body[16:] if kind == "multirangeuniform" else body[12:]
        parameters[key] = Sampler(kind, _unpack(f"<{len(numbers) // 4}f", numbers), int(seed))
    return parameters


def encode_stats(stats: Iterable[PlayerStat]) -> bytes:
    """Frame statistics, as a player does. The keys must be ASCII."""
    payloads = (_pack_text(s.key) + struct.pack("<fi", s.value, s.aggregation) for s in stats)
    return frame(_STATS, payloads)


def decode_stats(data: bytes) -> list[PlayerStat]:
    """Read the statistics, skipping every other channel."""
    stats = []
    for payload in read_payloads(_STATS, data):
        key, body = _split_text(payload)
        value, aggregation = _unpack("<fi", body)
        if not 0 <= aggregation <= max(Aggregation):
            raise ProtocolError(f"The statistic {key!r} has the unknown aggregation {aggregation}.")
        stats.append(PlayerStat(key, value, Aggregation(int(aggregation))))
    return stats


def _pack_sampler(sampler: Sampler) -> bytes:
    numbers = struct.pack(f"<{len(sampler.values)}f", *sampler.values)
    if sampler.kind == "constant":
        return struct.pack("<i", _CONSTANT) + numbers
    if sampler.kind == "multirangeuniform":
        numbers = struct.pack("<i", len(sampler.values)) + numbers
    return struct.pack("<iii", _SAMPLER, sampler.seed, _SAMPLER_KINDS.index(sampler.kind)) + numbers


def frame(channel: bytes, payloads: Iterable[bytes]) -> bytes:
    """Frame payloads for a channel, whose id is in .NET's byte order."""
    return b"".join(_FRAME_HEADER.pack(channel, len(payload)) + payload for payload in payloads)


def read_payloads(channel_id: bytes, data: bytes) -> Iterator[bytes]:
    """Yield the payloads of one channel, whose id is in .NET's byte order."""
    end = 0
    while end < len(data):
        start = end + _FRAME_HEADER.size
        if start > len(data):
            raise ProtocolError("A side-channel frame is cut short.")
        channel, size = _FRAME_HEADER.unpack_from(data, end)
        end = start + size
        if not start <= end <= len(data):
            raise ProtocolError(f"A side-channel frame claims an impossible {size} bytes.")
        if channel == channel_id:
            yield data[start:end]


def _pack_text(text: str) -> bytes:
    return struct.pack("<i", len(text)) + text.encode("ascii")


def _split_text(payload: bytes) -> tuple[str, bytes]:
    end = 4 + int.from_bytes(payload[:4], "little")
    return payload[4:end].decode("ascii", "replace"), payload[end:]


def _unpack(layout: str, body: bytes) -> tuple[float, ...]:
    try:
        return struct.unpack_from(layout, body)
    except struct.error:
        raise ProtocolError("A side-channel message is cut short.") from None
