"""The learner's gRPC port, which can be bound before torch has been imported."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from trainer_service.server.auth import AuthInterceptor
from trainer_service.transport.address import Address
from trainer_service.transport.endpoints import AddressUnavailableError, bind, new_server
from trainer_service.transport.proof import Prover
from trainer_service.transport.tls import TlsIdentity
from trainer_service.transport.tokens import TokenVerifier

MAX_STREAMS = 1024
_SPARE_THREADS = 64  # Each stream holds a thread, so short calls need threads of their own.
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
    """Bind a port, and yield the unstarted server with the address that it got.

    Args:
        verifier: If given, calls need a token, and calls for another `learner_id` are refused.
        identity: If given, the port speaks only TLS.
        or_any_port: Take a free port of the same host if the wanted port is taken.

    Raises:
        AddressUnavailableError: The port is taken, or the host is not this machine.
    """
    prover = None
    if verifier and verifier.proof_key and identity is None:
        prover = Prover(verifier.proof_key)
    interceptors = [] if verifier is None else [AuthInterceptor(verifier, learner_id, prover)]
    server = new_server(MAX_STREAMS + _SPARE_THREADS, keepalive=True, interceptors=interceptors)
    try:
        address = bind(server, address, identity)
    except AddressUnavailableError:
        if not or_any_port:
            raise
        address = bind(server, address._replace(port=0), identity)
    if prover is not None:
        prover.address = address
    try:
        yield server, address
    finally:
        server.stop(_SHUTDOWN_GRACE_S).wait()
