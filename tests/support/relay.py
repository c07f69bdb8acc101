"""A TCP link on loopback that can be cut."""

import socket
import threading
from contextlib import suppress


class Relay:
    """While it is cut, both ends hear nothing, and what they send is lost with its connection."""

    def __init__(self, address):
        host, _, port = address.rpartition(":")
        self._target = (host, int(port))
        self._server = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.getsockname()[1]}"
        self._is_cut = False
        self._cuts = 0
        self._sockets = [self._server]
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self._is_cut = True
        self._cuts += 1

    def mend(self):
        self._is_cut = False

    def close(self):
        for each in self._sockets:
            with each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._server.accept()
                self._sockets.append(near)
                if self._is_cut:
                    near.close()
                    continue
                far = socket.create_connection(self._target)
                self._sockets.append(far)
                for source, sink in ((near, far), (far, near)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=(source, sink), daemon=True).start()

    def _carry(self, source, sink):
        cuts = self._cuts
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if cuts == self._cuts:
                    sink.sendall(data)
            if cuts == self._cuts:
                sink.shutdown(socket.SHUT_WR)
