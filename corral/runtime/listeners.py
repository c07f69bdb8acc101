"""Opening the learner's gRPC and metrics ports, with authentication by default."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import grpc

from corral.credentials import load_or_create_token, read_token
from corral.runtime.options.table import DEFAULT_PORT
from corral.runtime.spec import NetworkOptions, RunSpec
from trainer_service.core.errors import CorralError
from trainer_service.runs.run_folder import RunFolder
from trainer_service.server.port import listening
from trainer_service.transport.address import ALL_INTERFACES, LOOPBACK, Address
from trainer_service.transport.endpoints import LearnerEndpoint
from trainer_service.transport.tls import TlsIdentity
from trainer_service.transport.tokens import TokenVerifier, new_token

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

log = logging.getLogger(__name__)


class Listeners(NamedTuple):
    """The learner's open ports, before any service is attached.

    Attributes:
        endpoint: How the run's own workers reach the learner, at the address that was bound.
        metrics: The registry served to Prometheus, or None without `--metrics-port`.
    """

    server: grpc.Server
    endpoint: LearnerEndpoint
    metrics: "CollectorRegistry | None"


@contextmanager
def open_listeners(spec: RunSpec, folder: RunFolder) -> Iterator[Listeners]:
    """Bind the learner's ports. On a cluster, the default is to listen on all interfaces.

    Args:
        folder: Lets a resumed run reuse its port and its generated token.

    Raises:
        CorralError: A port, the token or the certificate is unavailable.
    """
    network = spec.network
    resume = spec.settings.checkpoint_settings.resume
    default_host = ALL_INTERFACES if spec.on_cluster else LOOPBACK
    address = network.listen or Address(default_host, DEFAULT_PORT)
    any_port = network.listen is None or address.port == 0
    last_port = folder.last_port() if any_port and resume else None
    address = address._replace(port=last_port or address.port)
    verifier = network.verifier
    identity = network.identity
    if verifier is None:
        token, allows_anonymous_stats = _choose_token(network, address, folder)
        verifier = replace(
            TokenVerifier.for_token(token), allows_anonymous_stats=allows_anonymous_stats
        )
        if identity is None and needs_tls(address, plaintext=network.plaintext):
            identity = TlsIdentity.generate(token)
    # The run's workers get a temporary token, so the user's token is never passed to them.
    worker_token = new_token()
    verifier = verifier.with_token(worker_token)
    with ExitStack() as stack:
        port = listening(
            address, verifier, identity, learner_id=folder.lease.id, or_any_port=any_port
        )
        server, address = stack.enter_context(port)
        if last_port is not None and last_port != address.port:
            log.warning(
                "The run's last port is taken, so its waiting workers cannot rejoin. Restart the "
                "workers, or free the port and resume with --listen %s.",
                address._replace(port=last_port),
            )
        endpoint = LearnerEndpoint(address, worker_token, is_direct=True)
        if identity is not None:
            endpoint = replace(endpoint, tls_ca=identity.authority, tls_name=identity.name)
        metrics = None
        if network.metrics_port is not None:
            from trainer_service.server.metrics import serving_metrics

            metrics_address = address._replace(port=network.metrics_port)
            metrics = stack.enter_context(serving_metrics(metrics_address, verifier, identity))
        yield Listeners(server, endpoint, metrics)


def needs_tls(address: Address | None, *, plaintext: bool) -> bool:
    """Return whether a learner without `--tls-cert` generates a certificate.

    Args:
        address: The listening address. None means a cluster's default, all interfaces.
    """
    return not (plaintext or (address and address.is_loopback))


def _choose_token(network: NetworkOptions, address: Address, folder: RunFolder) -> tuple[str, bool]:
    """Return the run's token, and whether statistics may be read without the token."""
    if token := read_token(network.token_file):
        return token, False
    try:
        token, file = load_or_create_token(str(folder.path.resolve()))
    except CorralError as error:
        if not address.is_loopback:
            raise
        log.warning("%s Until then, no command can steer this run.", error)
        return new_token(), True
    if not address.is_loopback:
        log.info("Calls need a token. On other machines, pass a copy of %s as --token-file.", file)
    return token, address.is_loopback
