"""The HTTP port for Prometheus, with the same token and TLS rules as the gRPC port."""

import errno
import os
import re
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler
from typing_extensions import override

from trainer_service.transport.address import Address
from trainer_service.transport.endpoints import AddressUnavailableError
from trainer_service.transport.tls import TlsIdentity
from trainer_service.transport.tokens import AUTHORIZATION, TokenVerifier

_CLIENT_TIMEOUT_S = 10.0


@contextmanager
def serving_metrics(
    address: Address, verifier: TokenVerifier, identity: TlsIdentity | None
) -> Iterator[CollectorRegistry]:
    """Serve on a port, over HTTPS if there is an identity, and yield the registry.

    Raises:
        AddressUnavailableError: The port is taken, or the host is not this machine.
    """

    class Handler(MetricsHandler):
        registry = CollectorRegistry()
        timeout = _CLIENT_TIMEOUT_S

        @override
        def do_GET(self) -> None:
            # A web page can point a name of its own at loopback, but it cannot forge this header.
            host = re.sub(r":\d+$", "", self.headers.get("Host", "").lower())
            is_open = verifier.allows_anonymous_stats and Address(host, 0).is_loopback
            if is_open or verifier.verify(self.headers.get(AUTHORIZATION, "")):
                super().do_GET()
            else:
                self.send_error(HTTPStatus.UNAUTHORIZED, "This run needs its token")

    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        allow_reuse_address = os.name != "nt"  # Windows would share the port with its owner.
        daemon_threads = True

        @override
        def handle_error(self, request: Any, client_address: Any) -> None:
            """A client that hangs up or speaks something else is not the run's concern."""

    try:
        server = Server((address.bare_host, address.port), Handler)
    except OSError as error:
        cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise AddressUnavailableError(f"Cannot serve metrics on {address}: {cause}.") from None
    with server:
        if identity is not None:
            # Each handshake then happens in its request's thread, and cannot hold up the others.
            server.socket = identity.context.wrap_socket(
                server.socket, server_side=True, do_handshake_on_connect=False
            )
        threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
        try:
            yield Handler.registry
        finally:
            server.shutdown()
