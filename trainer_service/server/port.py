"""The learner's one port. It can be taken before torch has been imported."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from trainer_service.transport.endpoints import Address, AddressUnavailableError, bind, new_server

MAX_STREAMS = 1024
_SPARE_THREADS = 64  # Each stream holds a thread, so these are kept for short calls.
_SHUTDOWN_GRACE_S = 1.0


@contextmanager
def listening(
    address: Address, *, or_any_port: bool = False
) -> Iterator[tuple[grpc.Server, Address]]:
    """Hold a port, yielding a server that has yet to start and the address that it got.

    Args:
        address: Where to listen.
        or_any_port: Take a free port of the same host if that one is taken.

    Raises:
        AddressUnavailableError: The port cannot be had.
    """
    server = new_server(MAX_STREAMS + _SPARE_THREADS, keepalive=True)
    try:
        address = bind(server, address)
    except AddressUnavailableError:
        if not or_any_port:
            raise
        address = bind(server, address._replace(port=0))
    try:
        yield server, address
    finally:
        server.stop(_SHUTDOWN_GRACE_S).wait()
