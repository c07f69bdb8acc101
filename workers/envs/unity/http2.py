"""The part of gRPC over HTTP/2 (RFC 9113) that is needed to answer Unity. It does no I/O.

A player waits for every answer, and gRPC's Python server takes longer over one call than a small
policy and the decoding together. Unity calls one method with no options, so request headers are
skipped unread, and response headers are constants.

The `h2` library is not used, because it is slower: `docs/internals/architecture.md` says how much.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from urllib.parse import quote

from trainer_service.core.errors import ProtocolError
from trainer_service.transport.endpoints import MAX_MESSAGE_BYTES


class Status(IntEnum):
    """The gRPC status codes with which a call is refused."""

    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    INTERNAL = 13


_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME = struct.Struct(">IBI")  # 24 bits of length and 8 of type; flags; stream
_PREFIX = struct.Struct(">?I")  # of a gRPC message: compressed flag; length
_SETTING = struct.Struct(">HI")
_UINT32 = struct.Struct(">I")
_DATA = 0
_HEADERS = 1
_RST_STREAM = 3
_SETTINGS = 4
_PING = 6
_WINDOW_UPDATE = 8
_END_STREAM = 0x1
_ACK = 0x1
_END_HEADERS = 0x4
_PADDED = 0x8
_LOW_31_BITS = 0x7FFF_FFFF  # The first bit of a stream's number or an increment is reserved.
_MAX_STREAMS_KEY = 3
_WINDOW_KEY = 4
_MAX_FRAME_KEY = 5

_DEFAULT_WINDOW = 65_535
MAX_WINDOW = 2**31 - 1
_DEFAULT_FRAME_BYTES = 1 << 14
_MAX_FRAME_BYTES = (1 << 24) - 1
_MAX_STREAMS = 8
_MAX_REASON_CHARS = 600  # Escaped, a reason must fit in the 8 KiB of metadata that clients accept.


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return _FRAME.pack(len(payload) << 8 | kind, flags, stream) + payload


def _header(name: str, value: str) -> bytes:
    """Encode a literal HPACK header (RFC 7541, 6.2.2), with no table and no Huffman code."""
    encoded = bytearray(1)
    for text in (name, value):
        encoded.append(min(len(text), 127))
        rest = len(text) - 127  # A longer length continues in groups of 7 bits, lowest first.
        if rest >= 128:
            encoded += bytes([rest & 127 | 128, rest >> 7])
        elif rest >= 0:
            encoded.append(rest)
        encoded += text.encode("ascii")
    return bytes(encoded)


_NO_TABLE = b"\x20"  # A table size of 0 suits every client.
_STATUS_200 = b"\x88"
_RESPONSE_HEADERS = _NO_TABLE + _STATUS_200 + _header("content-type", "application/grpc")
_OK_TRAILERS = _header("grpc-status", "0")


@dataclass(slots=True)
class _Stream:
    window: int  # how many bytes of its answer may be sent
    request: bytearray | None = field(default_factory=bytearray)  # None once complete
    unsent: memoryview | None = None


class Http2Connection:
    """The server's end of one connection.

    Attributes:
        output: Bytes to send. The caller deletes the bytes that it has sent.
    """

    def __init__(self, window: int = MAX_WINDOW) -> None:
        """Advertise flow-control windows of `window` bytes. By default, the client never waits."""
        settings = {
            _MAX_STREAMS_KEY: _MAX_STREAMS,
            _WINDOW_KEY: window,
            _MAX_FRAME_KEY: _MAX_FRAME_BYTES,
        }
        packed_settings = b"".join(_SETTING.pack(key, value) for key, value in settings.items())
        self.output = bytearray(_frame(_SETTINGS, 0, 0, packed_settings))
        self.output += _frame(_WINDOW_UPDATE, 0, 0, _UINT32.pack(window - _DEFAULT_WINDOW))
        self._refill_bytes = window // 8
        self._input = bytearray()
        self._has_preface = False
        self._streams: dict[int, _Stream] = {}
        self._newest_stream = 0
        self._received = 0  # bytes since our window was last refilled
        self._window = _DEFAULT_WINDOW  # the client's window for the whole connection
        self._stream_window = _DEFAULT_WINDOW  # the client's window for each new stream

    def receive(self, data: bytes) -> list[tuple[int, memoryview]]:
        """Parse more of the client's bytes, and return each completed (stream, request).

        Raises:
            ProtocolError: The connection must be closed.
        """
        self._input += data
        requests = []
        try:
            for kind, flags, stream, payload in self._frames():
                if kind == _DATA:
                    request = self._on_data(flags, stream, payload)
                    if request is not None:
                        requests.append((stream, request))
                elif kind == _HEADERS:
                    self._on_headers(flags, stream)
                else:
                    self._on_control(kind, flags, stream, payload)
        except (struct.error, IndexError):
            raise ProtocolError("A frame is malformed.") from None
        return requests

    def answer(self, stream: int, message: bytes) -> None:
        """End a call with a response, unless the client has cancelled the call."""
        if call := self._streams.get(stream):
            call.unsent = memoryview(_PREFIX.pack(False, len(message)) + message)
            self.output += _frame(_HEADERS, _END_HEADERS, stream, _RESPONSE_HEADERS)
            self._send(stream, call)

    def refuse(self, stream: int, status: Status, reason: str) -> None:
        """End an unanswered call with an error status."""
        if call := self._streams.pop(stream, None):
            text = quote(reason[:_MAX_REASON_CHARS], errors="replace")
            block = _RESPONSE_HEADERS + _header("grpc-status", f"{status:d}")
            block += _header("grpc-message", text)
            self.output += _frame(_HEADERS, _END_HEADERS | _END_STREAM, stream, block)
            if call.request is not None:  # RST_STREAM with NO_ERROR tells the client to stop.
                self.output += _frame(_RST_STREAM, 0, stream, _UINT32.pack(0))

    def _frames(self) -> Iterator[tuple[int, int, int, bytearray]]:
        data = self._input
        if not self._has_preface:
            if not _PREFACE.startswith(data[: len(_PREFACE)]):
                raise ProtocolError("This is not HTTP/2.")
            if len(data) < len(_PREFACE):
                return
            del data[: len(_PREFACE)]
            self._has_preface = True
        while len(data) >= _FRAME.size:
            length_and_kind, flags, stream = _FRAME.unpack_from(data)
            end = _FRAME.size + (length_and_kind >> 8)
            if len(data) < end:
                return
            payload = data[_FRAME.size : end]
            del data[:end]
            yield length_and_kind & 0xFF, flags, stream & _LOW_31_BITS, payload

    def _on_headers(self, flags: int, stream: int) -> None:
        if stream <= self._newest_stream:
            return  # gRPC's clients send no trailers.
        self._newest_stream = stream
        self._streams[stream] = _Stream(self._stream_window)
        if len(self._streams) > _MAX_STREAMS:
            self.refuse(stream, Status.RESOURCE_EXHAUSTED, "Too many calls are open.")
        elif flags & _END_STREAM:
            self.refuse(stream, Status.INTERNAL, "The call has no message.")

    def _on_data(self, flags: int, stream: int, payload: bytearray) -> memoryview | None:
        self._received += len(payload)
        if self._received >= self._refill_bytes:
            self.output += _frame(_WINDOW_UPDATE, 0, 0, _UINT32.pack(self._received))
            self._received = 0
        call = self._streams.get(stream)
        if call is None or call.request is None:
            return None
        if flags & _PADDED:  # The first byte is the length of the padding at the end.
            payload = payload[1 : max(1, len(payload) - payload[0])]
        request = call.request
        request += payload
        if flags & _END_STREAM:
            call.request = None
        is_compressed = False
        length = 0
        with suppress(struct.error):
            is_compressed, length = _PREFIX.unpack_from(request)
        missing = _PREFIX.size + length - len(request)
        is_cut_short = missing > 0 and call.request is None
        if length > MAX_MESSAGE_BYTES:
            limit = f"A message may have {MAX_MESSAGE_BYTES >> 20} MiB."
            self.refuse(stream, Status.RESOURCE_EXHAUSTED, limit)
        elif is_compressed or missing < 0 or is_cut_short:
            self.refuse(stream, Status.INTERNAL, "A call must hold one message, uncompressed.")
        elif call.request is None:
            return memoryview(request)[_PREFIX.size :]
        return None

    def _on_control(self, kind: int, flags: int, stream: int, payload: bytearray) -> None:
        if kind == _PING and not flags & _ACK:
            self.output += _frame(_PING, _ACK, 0, bytes(payload[:8]))
        elif kind == _RST_STREAM:
            self._streams.pop(stream, None)
        elif kind == _WINDOW_UPDATE:
            increment = _UINT32.unpack(payload)[0] & _LOW_31_BITS
            if stream == 0:
                self._window += increment
            elif stream in self._streams:
                self._streams[stream].window += increment
        elif kind == _SETTINGS and not flags & _ACK:
            settings = dict(_SETTING.iter_unpack(payload))
            window = settings.get(_WINDOW_KEY, self._stream_window)
            for call in self._streams.values():
                call.window += window - self._stream_window
            self._stream_window = window
            self.output += _frame(_SETTINGS, _ACK, 0)
        for number, call in list(self._streams.items()):
            self._send(number, call)

    def _send(self, stream: int, call: _Stream) -> None:
        """Send as much of a response as the client's stream and connection windows allow."""
        while call.unsent:
            room = min(call.window, self._window, _DEFAULT_FRAME_BYTES)
            if room <= 0:
                return
            part = call.unsent[:room]
            call.unsent = call.unsent[room:]
            call.window -= len(part)
            self._window -= len(part)
            self.output += _frame(_DATA, 0, stream, bytes(part))
            if not call.unsent:
                self.output += _frame(_HEADERS, _END_HEADERS | _END_STREAM, stream, _OK_TRAILERS)
                del self._streams[stream]
