"""The selector on which a worker's loop waits for its players' sockets and for other threads."""

import selectors
import socket
from collections.abc import Callable
from contextlib import suppress


class WakeableSelector:
    """A socket selector whose wait can be interrupted. Only `wake` is thread-safe."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._is_woken = False
        self._is_waiting = False
        self._socket_count = -1  # not counting the wake-up socket
        self.register(self._wakeup_reader, lambda: self._wakeup_reader.recv(4096))

    def wake(self) -> None:
        """End the current `wait`, or else the next one."""
        self._is_woken = True
        if self._is_waiting:
            with suppress(OSError):  # The socket is full of wake-ups, or closed.
                self._wakeup_writer.send(b"!")

    def register(
        self, sock: socket.socket, callback: Callable[[], object], *, writing: bool = False
    ) -> None:
        """Start watching a socket, or change how it is watched.

        `wait` runs `callback` when the socket is readable, and with `writing` also when writable.
        """
        self.unregister(sock)
        events = selectors.EVENT_READ
        if writing:
            events |= selectors.EVENT_WRITE
        self._selector.register(sock, events, callback)
        self._socket_count += 1

    def unregister(self, sock: socket.socket) -> None:
        """Stop watching a socket, if it is watched. Call this before closing the socket."""
        with suppress(KeyError):
            self._selector.unregister(sock)
            self._socket_count -= 1

    def wait(self, timeout_s: float) -> None:
        """Sleep until woken or until a socket is ready, and run the ready sockets' callbacks."""
        if self._socket_count or not self._is_woken:
            self._is_waiting = True  # Set before `_is_woken` is read, so that no wake is lost.
            ready = self._selector.select(0 if self._is_woken else timeout_s)
            self._is_waiting = False
            for key, _ in ready:
                key.data()
        self._is_woken = False

    def close(self) -> None:
        for resource in (self._selector, self._wakeup_reader, self._wakeup_writer):
            resource.close()
