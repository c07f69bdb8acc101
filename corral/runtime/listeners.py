"""Opening a learner's ports, closed to strangers by default."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import grpc

from corral.credentials import given_token, keep_token
from corral.runtime.spec import NetworkOptions, RunSpec
from trainer_service.core.errors import CorralError
from trainer_service.server.port import listening
from trainer_service.storage.run_folder import RunFolder
from trainer_service.transport.address import EVERYWHERE, LOOPBACK, Address
from trainer_service.transport.endpoints import LearnerEndpoint
from trainer_service.transport.tls import TlsIdentity
from trainer_service.transport.tokens import TokenVerifier, new_token

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

log = logging.getLogger(__name__)

DEFAULT_PORT = 7600


class Listeners(NamedTuple):
    """A learner's ports, which answer nothing yet.

    Attributes:
        server: For the gRPC services.
        remote: How the run's own workers get in. Its address is the one listened on.
        metrics: What Prometheus is served, if it is.
    """

    server: grpc.Server
    remote: LearnerEndpoint
    metrics: "CollectorRegistry | None"


@contextmanager
def open_listeners(spec: RunSpec, folder: RunFolder) -> Iterator[Listeners]:
    """Hold the ports.

    Args:
        spec: The user's wishes. On a cluster other nodes must get in, which changes the default.
        folder: The run's, by which its port and a generated token are found again after a resume.

    Raises:
        CorralError: A port, the token or the certificate cannot be had.
    """
    network, to_cluster = (
        spec.network,
        spec.workers is not None and spec.workers.cluster is not None,
    )
    address = network.listen or Address(EVERYWHERE if to_cluster else LOOPBACK, DEFAULT_PORT)
    may_choose = network.listen is None or address.port == 0
    last_port = (
        folder.last_port() if may_choose and spec.settings.checkpoint_settings.resume else None
    )
    address = address._replace(port=last_port or address.port)
    verifier, identity = network.verifier, network.identity
    if verifier is None:
        token, allows_reading = _choose_token(network, address, folder)
        verifier = replace(TokenVerifier.for_token(token), allows_reading=allows_reading)
        if identity is None and needs_tls(address, plaintext=network.plaintext):
            identity = TlsIdentity.generate(token)
    # The run's own workers get a token that dies with it, so the user's goes nowhere.
    verifier = verifier.with_token(own_token := new_token())
    with ExitStack() as stack:
        port = listening(
            address, verifier, identity, learner_id=folder.lease.id, or_any_port=may_choose
        )
        server, address = stack.enter_context(port)
        if last_port not in (None, address.port):
            log.warning(
                "The run's last port is taken, so its waiting workers cannot rejoin. Restart them, "
                "or free it and resume with --listen %s.",
                address._replace(port=last_port or 0),
            )
        remote = LearnerEndpoint(address, own_token, is_direct=True)
        if identity is not None:
            remote = replace(remote, tls_ca=identity.authority, tls_name=identity.name)
        metrics = None
        if network.metrics_port is not None:
            from trainer_service.server.metrics import serving_metrics

            where = address._replace(port=network.metrics_port)
            metrics = stack.enter_context(serving_metrics(where, verifier, identity))
        yield Listeners(server, remote, metrics)


def needs_tls(address: Address | None, *, plaintext: bool) -> bool:
    """Say whether a learner without a certificate of the user's makes its own.

    Args:
        address: Where it listens. None stands for a cluster's default.
        plaintext: `--plaintext`.
    """
    return not (plaintext or (address and address.is_loopback))


def _choose_token(network: NetworkOptions, address: Address, folder: RunFolder) -> tuple[str, bool]:
    """Return the run's token, and whether its statistics may be read without it."""
    if token := given_token(network.token_file):
        return token, False
    try:
        token, file = keep_token(str(folder.path.resolve()))
    except CorralError as error:
        if not address.is_loopback:
            raise
        log.warning("%s Until then, no command can steer this run.", error)
        return new_token(), True
    if not address.is_loopback:
        log.info("Calls need a token. On other machines, pass a copy of %s as --token-file.", file)
    return token, address.is_loopback
