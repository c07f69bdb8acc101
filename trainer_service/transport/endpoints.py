"""gRPC servers and channels, with the options that both ends must agree on."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import grpc

from trainer_service.core.errors import CorralError
from trainer_service.messages.generated import exchange_pb2
from trainer_service.transport.address import LOOPBACK, Address
from trainer_service.transport.tls import TlsIdentity
from trainer_service.transport.tokens import AUTHORIZATION, LEARNER_ID

MAX_MESSAGE_BYTES = 512 << 20
UNITY_EXCHANGE = "/communicator_objects.UnityToExternalProto/Exchange"
_KEEPALIVE_MS = 10_000
_HANDSHAKE_TIMEOUT_S = 20.0

Metadata = tuple[tuple[str, str], ...]

_SHARED_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
)
_CLIENT_OPTIONS = (
    # By default, a client's reconnection backoff grows to two minutes.
    ("grpc.max_reconnect_backoff_ms", 2000),
    # By default, a new channel inherits an older channel's connection failure.
    ("grpc.use_local_subchannel_pool", 1),
)
_KEEPALIVE_OPTIONS = (
    ("grpc.keepalive_time_ms", _KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", 2 * _KEEPALIVE_MS),
    ("grpc.http2.ping_timeout_ms", 2 * _KEEPALIVE_MS),  # Newer gRPC releases use this option.
    # A worker that waits for a long update sends nothing but pings.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", _KEEPALIVE_MS // 2),
)


@dataclass(frozen=True)
class LearnerEndpoint:
    """A learner's address, and the credentials for calling it.

    Attributes:
        token: The run's bearer token, if the run has one.
        tls_ca: The certificates to trust, in PEM. Without them the connection is not encrypted.
        tls_name: The name to expect in the learner's certificate, if not the address's host.
        is_direct: Ignore `https_proxy` and the like, as is always done for loopback.
        learner_id: If set, a learner with another id refuses the call.
        asks_for_proof: Whether the listener must first prove that it knows the token.
    """

    address: Address
    token: str | None = field(default=None, repr=False)
    tls_ca: str | None = None
    tls_name: str | None = None
    is_direct: bool = False
    learner_id: str | None = None
    asks_for_proof: bool = False

    @property
    def metadata(self) -> Metadata:
        """The gRPC metadata with the plain token. `proof.call_metadata` decides its use."""
        items = []
        if self.token:
            items.append((AUTHORIZATION, f"Bearer {self.token}"))
        if self.learner_id:
            items.append((LEARNER_ID, self.learner_id))
        return tuple(items)


class AddressUnavailableError(CorralError):
    """A server could not bind its address."""


def new_server(
    threads: int, *, keepalive: bool, interceptors: Sequence[grpc.ServerInterceptor] = ()
) -> grpc.Server:
    """Make a server that has no port yet.

    Args:
        threads: The maximum number of concurrent calls. Threads start on demand.
        keepalive: Ping clients, and drop those that do not answer.
    """
    # With gRPC's default, two runs would silently share a port.
    options: list[tuple[str, int]] = [("grpc.so_reuseport", 0), *_SHARED_OPTIONS]
    if keepalive:
        options += _KEEPALIVE_OPTIONS
    pool = ThreadPoolExecutor(threads, "grpc")
    return grpc.server(pool, interceptors=list(interceptors), options=options)


def bind(server: grpc.Server, address: Address, identity: TlsIdentity | None = None) -> Address:
    """Add a port to a server that has not started, and return the bound address.

    Port 0 picks a free port. With an `identity`, the port accepts only TLS.

    Raises:
        AddressUnavailableError: The port is in use, or the host is not this machine.
    """
    # gRPC would take a name's IPv6 address alone if another program had the IPv4 one.
    if address.host == "localhost":
        address = address._replace(host=LOOPBACK)
    try:
        if identity is None:
            return address._replace(port=server.add_insecure_port(str(address)))
        return address._replace(port=server.add_secure_port(str(address), identity.credentials))
    except RuntimeError:
        cause = "" if address.dialable.is_loopback else ", or this machine has no such address"
        raise AddressUnavailableError(
            f"Cannot listen on {address}: the port is in use{cause}."
        ) from None


def open_channel(endpoint: LearnerEndpoint, *, keepalive: bool = True) -> grpc.Channel:
    """Make a channel, which connects at its first call. Each call must pass its metadata.

    Args:
        keepalive: Ping the server, which must also have been made with `keepalive`.
    """
    address = endpoint.address.dialable
    options: list[tuple[str, int | str]] = [*_SHARED_OPTIONS, *_CLIENT_OPTIONS]
    if keepalive:
        options += _KEEPALIVE_OPTIONS
    if endpoint.is_direct or address.is_loopback:
        options.append(("grpc.enable_http_proxy", 0))
    if endpoint.tls_ca is None:
        return grpc.insecure_channel(str(address), options)
    if endpoint.tls_name is not None:
        options.append(("grpc.ssl_target_name_override", endpoint.tls_name))
    credentials = grpc.ssl_channel_credentials(endpoint.tls_ca.encode())
    return grpc.secure_channel(str(address), credentials, options)


def check_handshake(identity: TlsIdentity) -> None:
    """Connect once to a loopback server with this identity, as the run's own workers will.

    Raises:
        CorralError: gRPC rejects the certificate. Workers would otherwise retry in silence.
    """
    server = new_server(1, keepalive=False)
    try:
        address = bind(server, Address(LOOPBACK, 0), identity)
        server.start()
        endpoint = LearnerEndpoint(address, tls_ca=identity.authority, tls_name=identity.name)
        with open_channel(endpoint, keepalive=False) as channel:
            empty_call(channel, "/corral/Handshake", _HANDSHAKE_TIMEOUT_S)
    except AddressUnavailableError:
        reason = "gRPC cannot load the certificate."
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            return
        reason = f"gRPC says: {error_details(error)}."
    finally:
        server.stop(None)
    raise CorralError(
        "No client can connect with the --tls-cert. The certificate must be valid today, and have "
        f"a key of RSA, P-256 or P-384. {reason}"
    )


def empty_call(
    channel: grpc.Channel, method: str, timeout_s: float, metadata: Metadata = ()
) -> None:
    """Call a method with an empty request, or raise `grpc.RpcError`."""
    call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)
    call(b"", timeout_s, metadata)


def error_details(error: grpc.RpcError) -> str:
    """Return an error's details on one line. On Windows they have line breaks."""
    return " ".join(str(error.details()).split())


def exchange_stub(
    channel: grpc.Channel,
) -> "grpc.UnaryUnaryMultiCallable[exchange_pb2.Message, exchange_pb2.Message]":
    """Make a stub for Unity's Exchange call. protoc cannot, since our proto package differs."""
    message = exchange_pb2.Message
    return channel.unary_unary(UNITY_EXCHANGE, message.SerializeToString, message.FromString)
