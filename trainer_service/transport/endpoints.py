"""gRPC servers and channels, with the options that both ends must agree on."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

import grpc

from trainer_service.core.errors import CorralError

LOOPBACK = "127.0.0.1"
MAX_MESSAGE_BYTES = 512 << 20
_KEEPALIVE_MS = 20_000

_SHARED_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
)
_KEEPALIVE_OPTIONS = (
    ("grpc.keepalive_time_ms", _KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", 3 * _KEEPALIVE_MS),
    # A worker that waits for a long update sends nothing but pings.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", _KEEPALIVE_MS // 2),
)


class Address(NamedTuple):
    """A host and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read an address.

        Args:
            text: `HOST:PORT`, with an IPv6 host in brackets.

        Raises:
            CorralError: It is not of that form.
        """
        host, _, port = text.strip().rpartition(":")
        if not (host and port.isdecimal() and len(port) <= 5 and int(port) <= 65535):
            raise CorralError(f"{text!r} is not an address like 127.0.0.1:7600.")
        return cls(host, int(port))

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        """Whether only this machine can reach it."""
        return self.host in ("localhost", "[::1]") or self.host.startswith("127.")

    @property
    def dialable(self) -> "Address":
        """The address at which this machine reaches a server that listens here."""
        return self._replace(host=LOOPBACK) if self.host in ("0.0.0.0", "[::]") else self


class AddressUnavailableError(CorralError):
    """A server could not listen where it was told to."""


def new_server(threads: int, *, keepalive: bool) -> grpc.Server:
    """Make a server that has no port yet.

    Args:
        threads: How many calls it can serve at once. Threads start only when they are needed.
        keepalive: Ping clients, and drop those that stay silent. Unity's Editor may be paused in a
            debugger for any time, so it is never pinged.
    """
    # With gRPC's default, two runs would share a port in silence.
    options: Sequence[tuple[str, int]] = (("grpc.so_reuseport", 0), *_SHARED_OPTIONS)
    if keepalive:
        options = (*options, *_KEEPALIVE_OPTIONS)
    return grpc.server(ThreadPoolExecutor(threads, "grpc"), options=options)


def bind(server: grpc.Server, address: Address) -> Address:
    """Give a server its port.

    Args:
        server: One that has not started.
        address: Where to listen. Port 0 takes any free one.

    Returns:
        Where it listens.

    Raises:
        AddressUnavailableError: The port is taken, or the host is not this machine.
    """
    # gRPC would take a name's IPv6 address alone if another program had the IPv4 one.
    if address.host == "localhost":
        address = address._replace(host=LOOPBACK)
    try:
        return address._replace(port=server.add_insecure_port(str(address)))
    except RuntimeError:
        cause = "" if address.dialable.is_loopback else ", or this machine has no such address"
        raise AddressUnavailableError(
            f"Cannot listen on {address}: the port is in use{cause}."
        ) from None


def open_channel(address: Address, *, keepalive: bool = True) -> grpc.Channel:
    """Make a channel, which connects at its first call.

    Args:
        address: The server's.
        keepalive: Ping the server, which must have been made to expect that.
    """
    options: Sequence[tuple[str, int]] = _SHARED_OPTIONS
    if keepalive:
        options = (*options, *_KEEPALIVE_OPTIONS)
    if address.dialable.is_loopback:
        options = (*options, ("grpc.enable_http_proxy", 0))
    return grpc.insecure_channel(str(address.dialable), options=options)
