"""The gRPC server that one Unity player calls."""

import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import NamedTuple

import grpc

from trainer_service.messages.generated.exchange_pb2 import Message
from trainer_service.messages.unity import closing_message
from trainer_service.transport.address import LOOPBACK, Address
from trainer_service.transport.endpoints import bind, new_server
from trainer_service.transport.methods import EXCHANGE

_SHUTDOWN_GRACE_S = 1.0


class _Call(NamedTuple):
    request: Message
    response: SimpleQueue[Message]


class Listener:
    """Holds each call open until the worker's thread answers it.

    Nothing in a message names its sender, so every player needs a port and a server of its own.

    Attributes:
        port: Where it listens, on loopback only: Unity's client can dial nothing else.
    """

    def __init__(self, port: int, wake: Callable[[], None]) -> None:
        """Start listening.

        Args:
            port: 0 takes any free one.
            wake: Called whenever a call arrives.

        Raises:
            AddressUnavailableError: The port is taken.
        """
        self._wake = wake
        self._lock = threading.Lock()
        self._calls: deque[_Call] = deque()
        self._is_dismissed, self._has_told = False, threading.Event()
        self._server = new_server(threads=1, keepalive=False)
        EXCHANGE.serve(self._server, self._exchange)
        self.port = bind(self._server, Address(LOOPBACK, port)).port
        self._server.start()

    def request(self) -> Message | None:
        """Return what the open call says, if there is one."""
        return self._calls[0].request if self._calls else None

    def answer(self, response: Message) -> None:
        """End the open call.

        Args:
            response: What the player gets.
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

    def _exchange(self, request: Message, _context: grpc.ServicerContext) -> Message:
        call = _Call(request, SimpleQueue())
        with self._lock:
            if self._is_dismissed:
                self._has_told.set()
                return closing_message()
            self._calls.append(call)
        self._wake()
        return call.response.get()
