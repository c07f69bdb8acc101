"""What a worker's one loop sleeps on: its players' sockets, and a ring from other threads."""

import selectors
import socket
from collections.abc import Callable
from contextlib import suppress


class WakeableSelector:
    """Remembers a ring until it is heard. Only `ring` may be called from another thread."""

    def __init__(self) -> None:
        """Start silent, with no sockets to watch."""
        self._selector = selectors.DefaultSelector()
        self._bell, self._button = socket.socketpair()
        self._button.setblocking(False)
        self._has_rung = self._is_asleep = False
        self._sockets = -1  # besides the bell
        self.watch(self._bell, lambda: self._bell.recv(4096))

    def ring(self) -> None:
        """End the present wait, or the next."""
        self._has_rung = True
        if self._is_asleep:
            with suppress(OSError):  # It is full of rings, or closed.
                self._button.send(b"!")

    def watch(
        self, end: socket.socket, serve: Callable[[], object], *, writing: bool = False
    ) -> None:
        """Start watching a socket, or change how.

        Args:
            end: The socket.
            serve: Called from `wait` whenever it can be read.
            writing: And whenever it can be written.
        """
        self.forget(end)
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if writing else 0)
        self._selector.register(end, events, serve)
        self._sockets += 1

    def forget(self, end: socket.socket) -> None:
        """Stop watching a socket, before it is closed.

        Args:
            end: It need not be watched.
        """
        with suppress(KeyError):
            self._selector.unregister(end)
            self._sockets -= 1

    def wait(self, timeout_s: float) -> None:
        """Sleep until there is a ring or a socket is ready, and serve those that are.

        Args:
            timeout_s: The longest to sleep.
        """
        if self._sockets or not self._has_rung:
            self._is_asleep = True  # Before looking, so that no ring falls in between.
            ready = self._selector.select(0 if self._has_rung else timeout_s)
            self._is_asleep = False
            for key, _ in ready:
                key.data()
        self._has_rung = False

    def close(self) -> None:
        """Free its own sockets."""
        for each in (self._selector, self._bell, self._button):
            each.close()
