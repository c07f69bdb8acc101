"""The gRPC server that one Unity player calls."""

import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import NamedTuple

import grpc

from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.messages.generated.exchange_pb2 import Message
from trainer_service.messages.unity import closing_message
from trainer_service.transport.address import LOOPBACK, Address
from trainer_service.transport.endpoints import bind, new_server
from trainer_service.transport.methods import EXCHANGE, refuse

_SHUTDOWN_GRACE_S = 1.0
_THREADS = 4  # A held call must not delay the refusal of another.


class Call(NamedTuple):
    """One message, whose sender waits.

    Attributes:
        request: What it says.
        peer: The sender's address, which stays the same for as long as its connection lasts.
        response: Takes the answer, or the reason for a refusal.
    """

    request: Message
    peer: str
    response: SimpleQueue[Message | CorralError]


class Listener:
    """Holds each call open until the worker's thread answers it.

    Nothing in a message names its sender, so every player needs a port and a server of its own.

    Attributes:
        port: Where it listens, on loopback only: Unity's client can dial nothing else.
    """

    def __init__(
        self, port: int, wake: Callable[[], None], vet: Callable[[Call], None] = lambda _call: None
    ) -> None:
        """Start listening.

        Args:
            port: 0 takes any free one.
            wake: Called whenever a call arrives.
            vet: Sees each call first, in the server's thread, and may raise `ProtocolError`.

        Raises:
            AddressUnavailableError: The port is taken.
        """
        self._wake, self._vet = wake, vet
        self._lock = threading.Lock()
        self._calls: deque[Call] = deque()
        self._is_dismissed, self._has_told = False, threading.Event()
        self._server = new_server(_THREADS, keepalive=False)
        EXCHANGE.serve(self._server, self._exchange)
        self.port = bind(self._server, Address(LOOPBACK, port)).port
        self._server.start()

    def call(self) -> Call | None:
        """Return the oldest open call, if there is one."""
        return self._calls[0] if self._calls else None

    def answer(self, response: Message | CorralError) -> None:
        """End the oldest open call.

        Args:
            response: What its sender gets, or why it is refused.
        """
        self._calls.popleft().response.put(response)

    def dismiss(self) -> None:
        """Tell the player to quit, in the open call or in its next."""
        with self._lock:
            self._is_dismissed = True
        while self._calls:
            self.answer(closing_message())
            self._has_told.set()

    def close(self, patience_s: float = 0.0) -> None:
        """Free the port.

        Args:
            patience_s: How long to wait for a call in which to tell the player to quit.
        """
        self.dismiss()
        self._has_told.wait(patience_s)
        self._server.stop(_SHUTDOWN_GRACE_S).wait()

    def _exchange(self, request: Message, context: grpc.ServicerContext) -> Message:
        call = Call(request, context.peer(), SimpleQueue())
        try:
            self._vet(call)
        except ProtocolError as error:
            refuse(context, error)
        with self._lock:
            if self._is_dismissed:
                self._has_told.set()
                return closing_message()
            self._calls.append(call)
        self._wake()
        if isinstance(response := call.response.get(), CorralError):
            refuse(context, response)
        return response
