"""Certificates and keys, checked as they are read: gRPC would only say that it failed."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from trainer_service.core.errors import CorralError

if TYPE_CHECKING:
    from cryptography.x509 import Certificate


def read_certificates(path: Path) -> str:
    """Return the certificates of a PEM file, and nothing else that it holds.

    Args:
        path: The file.

    Raises:
        CorralError: It cannot be read, or has none.
    """
    from cryptography.hazmat.primitives.serialization import Encoding

    return "".join(each.public_bytes(Encoding.PEM).decode() for each in _load(path))


@dataclass(frozen=True)
class Identity:
    """What a server proves itself with.

    Attributes:
        cert: Its certificate in PEM, followed by any intermediate ones.
        key: Its private key in PEM, without a password.
    """

    cert: Path
    key: Path

    @property
    def context(self) -> ssl.SSLContext:
        """The two, for Python's own servers."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.cert, self.key, password="")  # None would prompt.
        except OSError as error:
            raise CorralError(
                f"{self.key} must be the key of the certificate {self.cert}, in PEM and without "
                f"a password: {error.strerror}."
            ) from None
        return context

    @property
    def credentials(self) -> grpc.ServerCredentials:
        """The two, for gRPC."""
        chain, _ = read_certificates(self.cert), self.context
        return grpc.ssl_server_credentials([(self.key.read_bytes(), chain.encode())])

    @property
    def name(self) -> str:
        """A host for which the certificate is valid."""
        from cryptography import x509

        for extension in _load(self.cert)[0].extensions:
            if isinstance(extension.value, x509.SubjectAlternativeName):
                for name in extension.value:
                    if isinstance(name, x509.DNSName | x509.IPAddress):
                        return str(name.value).replace("*", "any")
        raise CorralError(f"The certificate {self.cert} names no host in its subjectAltName.")


def _load(path: Path) -> "list[Certificate]":
    from cryptography import x509  # Most runs need not pay for this.

    try:
        return x509.load_pem_x509_certificates(path.read_bytes())
    except OSError as error:
        raise CorralError(f"Cannot read the certificate {path}: {error.strerror}.") from None
    except ValueError:
        raise CorralError(f"{path} holds no certificate in PEM.") from None
