"""The learner's one port. It can be taken before torch has been imported."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from trainer_service.server.auth import AuthInterceptor
from trainer_service.transport.address import Address
from trainer_service.transport.endpoints import AddressUnavailableError, bind, new_server
from trainer_service.transport.tls import TlsIdentity
from trainer_service.transport.tokens import TokenVerifier

MAX_STREAMS = 1024
_SPARE_THREADS = 64  # Each stream holds a thread, so these are kept for short calls.
_SHUTDOWN_GRACE_S = 1.0


@contextmanager
def listening(
    address: Address,
    verifier: TokenVerifier | None = None,
    identity: TlsIdentity | None = None,
    *,
    learner_id: str = "",
    or_any_port: bool = False,
) -> Iterator[tuple[grpc.Server, Address]]:
    """Hold a port, yielding a server that has yet to start and the address that it got.

    Args:
        address: Where to listen.
        verifier: With one, calls need a token.
        identity: With one, the port speaks only TLS.
        learner_id: Calls that name another are refused, if there is a lock.
        or_any_port: Take a free port of the same host if that one is taken.

    Raises:
        AddressUnavailableError: The port cannot be had.
    """
    guards = [] if verifier is None else [AuthInterceptor(verifier, learner_id)]
    server = new_server(MAX_STREAMS + _SPARE_THREADS, keepalive=True, interceptors=guards)
    try:
        address = bind(server, address, identity)
    except AddressUnavailableError:
        if not or_any_port:
            raise
        address = bind(server, address._replace(port=0), identity)
    try:
        yield server, address
    finally:
        server.stop(_SHUTDOWN_GRACE_S).wait()
