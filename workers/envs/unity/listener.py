"""The gRPC server that one Unity player calls, run in the worker's own thread."""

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
from workers.envs.unity.http2 import MAX_WINDOW, Http2Connection, Status

_MAX_CONNECTIONS = 32
_READ_BYTES = 1 << 18
_MAX_ANSWER_BYTES = 4 << 20  # Unity's gRPC library refuses more, and the player then quits.
_MAX_UNSENT_BYTES = 16 * _MAX_ANSWER_BYTES
_FREE_PORT_ATTEMPTS = 16

CallHandler = Callable[["Call"], None]


class Connection:
    """One client connection. The worker's selector serves it, and it never blocks."""

    def __init__(
        self, sock: socket.socket, selector: WakeableSelector, on_call: CallHandler, window: int
    ) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.is_closed = False
        self._is_writing = False
        self._socket = sock
        self._selector = selector
        self._on_call = on_call
        self._http2 = Http2Connection(window)
        selector.register(sock, self._on_ready)
        self._flush()

    def answer(self, stream: int, response: Message | CorralError) -> None:
        """End a call with a response, or refuse the call with an error.

        Raises:
            CorralError: The response is larger than Unity accepts.
        """
        if isinstance(response, CorralError):
            self._http2.refuse(stream, Status.FAILED_PRECONDITION, str(response))
        else:
            data = response.SerializeToString()
            if len(data) > _MAX_ANSWER_BYTES:
                self.answer(stream, closing_message())
                raise _answer_too_large(len(data))
            self._http2.answer(stream, data)
        self._flush()

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._selector.unregister(self._socket)
            with self._socket, suppress(OSError):
                self._socket.recv(_READ_BYTES)  # Closing with unread bytes sends a TCP reset.

    def _on_ready(self) -> None:
        try:
            with suppress(BlockingIOError):
                data = self._socket.recv(_READ_BYTES)
                if not data:
                    self.close()
                for stream, request in self._http2.receive(data):
                    self._handle_request(stream, request)
        except (OSError, ProtocolError):
            self.close()
        self._flush()

    def _handle_request(self, stream: int, request: memoryview) -> None:
        try:
            self._on_call(Call(Message.FromString(bytes(request)), self, stream))
        except DecodeError:
            self._http2.refuse(stream, Status.INTERNAL, "The message is not protobuf.")

    def _flush(self) -> None:
        output = self._http2.output
        if self.is_closed or not output:
            return
        try:
            sent = self._socket.send(output)
            del output[:sent]
        except BlockingIOError:
            if len(output) > _MAX_UNSENT_BYTES:
                self.close()
        except OSError:
            self.close()
        has_more = len(output) > 0
        if has_more != self._is_writing and not self.is_closed:
            self._is_writing = has_more
            self._selector.register(self._socket, self._on_ready, writing=has_more)


def _answer_too_large(size: int) -> CorralError:
    return CorralError(
        f"One answer to a player would take {size / (1 << 20):.1f} MiB, and Unity accepts "
        f"{_MAX_ANSWER_BYTES >> 20} MiB. An answer holds the actions of every agent that decides "
        "in that step, and the side channels' messages. Put fewer agents in each player and raise "
        "--num-envs, or send less through side channels."
    )


class Call(NamedTuple):
    """One request, whose sender waits for the answer."""

    request: Message
    connection: Connection
    stream: int


def open_port(port: int) -> list[socket.socket]:
    """Listen on both loopback addresses: Unity dials `localhost`, and tries IPv6 first.

    Port 0 chooses a port that is free on both addresses.

    Raises:
        AddressUnavailableError: The port is in use.
    """
    cause = "the port is in use"
    attempts = 1 if port else _FREE_PORT_ATTEMPTS
    for _ in range(attempts):
        sockets: list[socket.socket] = []
        host = LOOPBACK
        try:
            sockets.append(socket.create_server((host, port)))
            host = "[::1]"
            bound_port = sockets[0].getsockname()[1]
            sockets.append(socket.create_server(("::1", bound_port), family=socket.AF_INET6))
        except OSError as error:
            is_taken = error.errno in (errno.EADDRINUSE, errno.EACCES)
            if sockets and not is_taken:
                return sockets  # The machine has no IPv6, so the IPv4 socket is enough.
            if error.errno == errno.EACCES:  # Windows gives this for ports that Hyper-V reserves.
                cause = "the port is in use, or the system reserves it"
            for listening in sockets:
                listening.close()
        else:
            return sockets
    raise AddressUnavailableError(f"Cannot listen on {host}:{port}: {cause}.")


class Listener:
    """Accepts one player's calls, and holds each call open until it is answered.

    Nothing in a message names its sender, so every player needs its own port.

    Attributes:
        has_sent_quit: Whether a caller has been told to quit.
    """

    def __init__(
        self, port: int, selector: WakeableSelector, validate: CallHandler, window: int = MAX_WINDOW
    ) -> None:
        """Start listening.

        Args:
            port: 0 chooses a free port.
            selector: Calls arrive during the selector's `wait`.
            validate: Called on each new call, and may raise `ProtocolError` to refuse it.
            window: The size of HTTP/2's flow-control window, in bytes.
        """
        self._window = window
        self._sockets = open_port(port)
        self._selector = selector
        self._validate = validate
        self.port: int = self._sockets[0].getsockname()[1]
        self._connections: list[Connection] = []
        self._calls: deque[Call] = deque()
        self._is_stopping = False
        self.has_sent_quit = False
        for listening in self._sockets:
            listening.setblocking(False)
            selector.register(listening, partial(self._accept, listening))

    def pending_call(self) -> Call | None:
        """Return the oldest open call, if there is one."""
        return self._calls[0] if self._calls else None

    def answer(self, response: Message | CorralError) -> None:
        """End the oldest open call with a response, or refuse it with an error."""
        _, connection, stream = self._calls.popleft()
        connection.answer(stream, response)
        if self._calls:
            self._selector.wake()

    def request_stop(self) -> None:
        """Tell the player to quit, in the open call or in its next call."""
        self._is_stopping = True
        while self._calls:
            self.answer(closing_message())
            self.has_sent_quit = True

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
        while self._sockets:
            with self._sockets.pop() as listening:
                self._selector.unregister(listening)

    def _accept(self, listening: socket.socket) -> None:
        self._connections = [each for each in self._connections if not each.is_closed]
        with suppress(OSError):
            sock, _ = listening.accept()
            if len(self._connections) < _MAX_CONNECTIONS:
                connection = Connection(sock, self._selector, self._on_call, self._window)
                self._connections.append(connection)
            else:
                sock.close()

    def _on_call(self, call: Call) -> None:
        try:
            self._validate(call)
        except ProtocolError as error:
            call.connection.answer(call.stream, error)
            return
        self._calls.append(call)
        if self._is_stopping:
            self.request_stop()
