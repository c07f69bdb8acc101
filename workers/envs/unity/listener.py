"""The port that one Unity player calls."""

import errno
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from google.protobuf.message import DecodeError

from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.messages.generated.exchange_pb2 import Message
from trainer_service.messages.unity import closing_message
from trainer_service.transport.address import LOOPBACK
from trainer_service.transport.endpoints import AddressUnavailableError
from workers.envs.selector import WakeableSelector
from workers.envs.unity.http2 import Http2Connection, Status

_MAX_PEERS = 32
_READ_BYTES = 1 << 18
_MAX_ANSWER_BYTES = 4 << 20  # Unity's gRPC library refuses more, and the player then quits.
_MAX_UNREAD_BYTES = 16 * _MAX_ANSWER_BYTES
_FREE_PORT_ATTEMPTS = 16


class Peer:
    """One connection. It is served in the worker's own thread, and never blocks."""

    def __init__(
        self, end: socket.socket, doorbell: WakeableSelector, take: Callable[["Call"], None]
    ) -> None:
        """Start serving.

        Args:
            end: Just accepted.
            doorbell: The worker's.
            take: Gets each call.
        """
        end.setblocking(False)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.is_closed = self._is_writing = False
        self._socket, self._doorbell, self._take = end, doorbell, take
        self._http2 = Http2Connection()
        doorbell.watch(end, self._serve)
        self._flush()

    def answer(self, stream: int, response: Message | CorralError) -> None:
        """End a call.

        Args:
            stream: The call's.
            response: What its sender gets, or why it is refused.

        Raises:
            CorralError: The response is larger than Unity takes.
        """
        if isinstance(response, CorralError):
            self._http2.refuse(stream, Status.FAILED_PRECONDITION, str(response))
        elif len(data := response.SerializeToString()) <= _MAX_ANSWER_BYTES:
            self._http2.answer(stream, data)
        else:
            self.answer(stream, closing_message())
            raise CorralError(
                f"One answer to a player would take {len(data) / (1 << 20):.1f} MiB, and Unity "
                f"accepts {_MAX_ANSWER_BYTES >> 20}. It holds the actions of every agent that "
                "decides in that step, and the side channels' messages. Put fewer agents in each "
                "player and raise --num-envs, or send less through side channels."
            )
        self._flush()

    def close(self) -> None:
        """Hang up."""
        if not self.is_closed:
            self.is_closed = True
            self._doorbell.forget(self._socket)
            with self._socket, suppress(OSError):
                self._socket.recv(_READ_BYTES)  # Unread bytes would reset the connection.

    def _serve(self) -> None:
        try:
            with suppress(BlockingIOError):
                if not (data := self._socket.recv(_READ_BYTES)):
                    self.close()
                for stream, request in self._http2.receive(data):
                    self._hear(stream, request)
        except (OSError, ProtocolError):
            self.close()
        self._flush()

    def _hear(self, stream: int, request: memoryview) -> None:
        try:
            self._take(Call(Message.FromString(bytes(request)), self, stream))
        except DecodeError:
            self._http2.refuse(stream, Status.INTERNAL, "The message is not protobuf.")

    def _flush(self) -> None:
        if self.is_closed or not (output := self._http2.output):
            return
        try:
            del output[: self._socket.send(output)]
        except BlockingIOError:
            if len(output) > _MAX_UNREAD_BYTES:
                self.close()
        except OSError:
            self.close()
        if bool(output) != self._is_writing and not self.is_closed:
            self._is_writing = bool(output)
            self._doorbell.watch(self._socket, self._serve, writing=self._is_writing)


class Call(NamedTuple):
    """One message, whose sender waits."""

    request: Message
    peer: Peer
    stream: int


def open_port(port: int) -> list[socket.socket]:
    """Listen on both loopback addresses: Unity dials `localhost`, and tries IPv6 first.

    Args:
        port: 0 takes any that is free on both.

    Raises:
        AddressUnavailableError: The port is taken.
    """
    for _ in range(1 if port else _FREE_PORT_ATTEMPTS):
        sockets, host = list[socket.socket](), LOOPBACK
        try:
            sockets.append(socket.create_server((host, port)))
            host, chosen = "[::1]", sockets[0].getsockname()[1]
            sockets.append(socket.create_server(("::1", chosen), family=socket.AF_INET6))
        except OSError as error:
            if not sockets or error.errno in (errno.EADDRINUSE, errno.EACCES):
                for each in sockets:
                    each.close()
                continue
            # Any other failure means that the machine has no IPv6, so nobody else listens there.
        return sockets
    raise AddressUnavailableError(f"Cannot listen on {host}:{port}: the port is in use.")


class Listener:
    """Holds each call open until it is answered.

    Nothing in a message names its sender, so every player needs a port of its own.

    Attributes:
        port: Where it listens.
        has_dismissed: Whether a caller has been told to quit.
    """

    def __init__(self, port: int, doorbell: WakeableSelector, vet: Callable[[Call], None]) -> None:
        """Start listening.

        Args:
            port: As for `open_port`.
            doorbell: Calls arrive while it waits.
            vet: Sees each call as it arrives, and may raise `ProtocolError`.
        """
        self._sockets, self._doorbell, self._vet = open_port(port), doorbell, vet
        self.port: int = self._sockets[0].getsockname()[1]
        self._peers, self._calls = list[Peer](), deque[Call]()
        self._is_dismissing = self.has_dismissed = False
        for each in self._sockets:
            each.setblocking(False)
            doorbell.watch(each, partial(self._accept, each))

    def call(self) -> Call | None:
        """Return the oldest open call, if there is one."""
        return self._calls[0] if self._calls else None

    def answer(self, response: Message | CorralError) -> None:
        """End the oldest open call.

        Args:
            response: What its sender gets, or why it is refused.
        """
        _, peer, stream = self._calls.popleft()
        peer.answer(stream, response)
        if self._calls:
            self._doorbell.ring()

    def dismiss(self) -> None:
        """Tell the player to quit, in the open call or in its next."""
        self._is_dismissing = True
        while self._calls:
            self.answer(closing_message())
            self.has_dismissed = True

    def close(self) -> None:
        """Free the port."""
        for peer in self._peers:
            peer.close()
        while self._sockets:
            with self._sockets.pop() as each:
                self._doorbell.forget(each)

    def _accept(self, listening: socket.socket) -> None:
        self._peers = [peer for peer in self._peers if not peer.is_closed]
        with suppress(OSError):
            end, _ = listening.accept()
            if len(self._peers) < _MAX_PEERS:
                self._peers.append(Peer(end, self._doorbell, self._take))
            else:
                end.close()

    def _take(self, call: Call) -> None:
        try:
            self._vet(call)
        except ProtocolError as error:
            call.peer.answer(call.stream, error)
            return
        self._calls.append(call)
        if self._is_dismissing:
            self.dismiss()
