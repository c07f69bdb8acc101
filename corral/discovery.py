"""Finding out whether a learner speaks TLS, and which of this machine's tokens is its own."""

import ssl
from dataclasses import replace

from corral.tokens import find_token
from trainer_service.core.errors import CorralError
from trainer_service.transport.endpoints import Remote
from trainer_service.transport.tls import GENERATED_HOST, authority_of, token_name_in
from trainer_service.transport.tokens import TOKEN_VARIABLE, new_token

GIVE_THE_TOKEN = f"Give its own in {TOKEN_VARIABLE} or --token-file."


def discover(remote: Remote, timeout_s: float) -> Remote:
    """Complete the credentials for a learner. Beyond loopback, the result always uses TLS.

    The certificate that is read here is not verified, and serves only to choose a token. The token
    then decides which certificate the real connection trusts.

    Args:
        remote: With no `tls_ca`, and with a token if the user gave one.
        timeout_s: For reading the certificate.

    Raises:
        CorralError: The learner needs credentials that this machine lacks.
    """
    address, token = remote.address.dialable, remote.token
    try:
        certificate = ssl.get_server_certificate(
            (address.bare_host, address.port), timeout=timeout_s
        )
        name = token_name_in(certificate)
    except (OSError, ValueError):  # It speaks plain text, is not up, or lies behind a proxy.
        if address.is_loopback:
            return remote
    else:
        if name is None:
            raise CorralError(
                f"The run at {remote.address} has its own certificate. Give --tls-ca."
            )
        if (token := token or find_token(name)) is None:
            raise CorralError(f"The run at {remote.address} needs a token. {GIVE_THE_TOKEN}")
    authority = authority_of(token or new_token())  # Without a token, nobody is trusted.
    return replace(remote, token=token, tls_ca=authority, tls_name=GENERATED_HOST)
