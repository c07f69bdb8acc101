"""TLS certificates and keys, given by the user or derived from a run's token.

A token seeds the key of a certificate authority. A learner and a client with the same token
therefore derive the same authority, and no certificate has to be copied between them.

`cryptography` is imported on demand, since a run on loopback does not need it.
"""

import hashlib
import ssl
import tempfile
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

import grpc

from trainer_service.core.errors import CorralError
from trainer_service.transport.tokens import public_token_name

if TYPE_CHECKING:
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ec import (
        EllipticCurvePrivateKey,
        EllipticCurvePublicKey,
    )

GENERATED_HOST = "corral"
"""The host name in a generated certificate, whatever address the learner has."""

_AUTHORITY_NAME = "corral token authority"
# The token decides who is trusted, so the dates are wide enough for any machine's clock.
_VALID_FROM = datetime(2000, 1, 1, tzinfo=UTC)
_VALID_UNTIL = datetime(2999, 1, 1, tzinfo=UTC)


def read_certificates(path: Path) -> str:
    """Return only the certificates of a PEM file, without any private key.

    Raises:
        CorralError: The file cannot be read, or has no certificate.
    """
    from cryptography import x509

    try:
        return "".join(map(_to_pem, x509.load_pem_x509_certificates(path.read_bytes())))
    except OSError as error:
        raise CorralError(f"Cannot read the certificate {path}: {error.strerror}.") from None
    except ValueError:
        raise CorralError(f"{path} holds no certificate in PEM.") from None


def ca_certificate(token: str) -> str:
    """Return the token's CA certificate in PEM, with which a client verifies the learner."""
    key = _authority_key(token)
    return _issue(_AUTHORITY_NAME, key.public_key(), signer=key)


def generate_keys() -> tuple[str, str]:
    """Return a new private key and its public key, both in PEM."""
    from cryptography.hazmat.primitives import serialization as formats
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    pem = formats.Encoding.PEM
    private = key.private_bytes(pem, formats.PrivateFormat.PKCS8, formats.NoEncryption())
    public = key.public_key().public_bytes(pem, formats.PublicFormat.SubjectPublicKeyInfo)
    return private.decode(), public.decode()


def certify(public_key: str, token: str) -> str:
    """Return a learner's certificate for a key of `generate_keys`, from the token's authority."""
    from cryptography.hazmat.primitives.serialization import load_pem_public_key

    public = cast("EllipticCurvePublicKey", load_pem_public_key(public_key.encode()))
    name = f"{GENERATED_HOST} {public_token_name(token)}".strip()
    return _issue(name, public, signer=_authority_key(token))


def certificate_token_name(certificate: str) -> str | None:
    """Return the public token name in a PEM certificate, without verifying the certificate.

    The result is None for a certificate that the user gave, and empty for a token that the user
    chose.
    """
    from cryptography import x509

    parsed = x509.load_pem_x509_certificate(certificate.encode())
    if parsed.issuer.rfc4514_string() != f"CN={_AUTHORITY_NAME}":
        return None
    return parsed.subject.rfc4514_string().removeprefix(f"CN={GENERATED_HOST}").lstrip()


@dataclass(frozen=True)
class TlsIdentity:
    """A server's TLS certificate and private key.

    Attributes:
        chain: The certificate in PEM, followed by any intermediate certificates.
        key: The private key in PEM.
        authority: The certificates with which a client can verify the server.
    """

    chain: str
    key: str = field(repr=False)
    authority: str

    @classmethod
    def read(cls, cert: Path, key: Path) -> Self:
        """Load and check `--tls-cert` and `--tls-key`. gRPC would fail without giving a reason.

        Raises:
            CorralError: A file cannot be read, or the key does not match the certificate.
        """
        chain = read_certificates(cert)
        try:
            _server_context(cert, key)
            return cls(chain, key.read_text("ascii", "ignore"), authority=chain)
        except OSError as error:
            raise CorralError(
                f"{key} must be the key of the certificate {cert}, in PEM and without a password: "
                f"{error.strerror}."
            ) from None

    @classmethod
    def generate(cls, token: str) -> Self:
        """Generate an identity signed by the token's authority. It does not reveal the token."""
        private_key, public_key = generate_keys()
        return cls(certify(public_key, token), private_key, ca_certificate(token))

    @property
    def context(self) -> ssl.SSLContext:
        """An SSL context for Python's servers. `ssl` loads a key only from a file."""
        with tempfile.TemporaryDirectory() as private_folder:
            file = Path(private_folder, "identity.pem")
            file.write_text(self.chain + self.key)
            return _server_context(file, file)

    @property
    def credentials(self) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials([(self.key.encode(), self.chain.encode())])

    @property
    def name(self) -> str:
        """A host for which the certificate is valid."""
        from cryptography import x509

        for extension in x509.load_pem_x509_certificate(self.chain.encode()).extensions:
            if isinstance(extension.value, x509.SubjectAlternativeName):
                for name in extension.value:
                    if isinstance(name, x509.DNSName | x509.IPAddress):
                        return str(name.value).replace("*", "any")
        raise CorralError("The --tls-cert names no host in its subjectAltName.")


def _server_context(cert: Path, key: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert, key, password="")  # None would prompt.
    return context


@cache
def _authority_key(token: str) -> "EllipticCurvePrivateKey":
    from cryptography.hazmat.primitives.asymmetric import ec

    # Anyone who sees a certificate can try tokens against it, so each try is made slow. 31 bytes
    # stay below the order of the curve.
    seed = hashlib.scrypt(
        token.encode(), salt=_AUTHORITY_NAME.encode(), n=2**14, r=8, p=1, dklen=31
    )
    return ec.derive_private_key(int.from_bytes(seed) + 1, ec.SECP256R1())


def _issue(name: str, public: "EllipticCurvePublicKey", signer: "EllipticCurvePrivateKey") -> str:
    """Sign a certificate, for a learner or for the authority itself, and return it in PEM."""
    from cryptography import x509
    from cryptography.hazmat.primitives.hashes import SHA256

    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    issuer = x509.Name.from_rfc4514_string(f"CN={_AUTHORITY_NAME}")
    is_authority = name == _AUTHORITY_NAME
    builder = (
        x509.CertificateBuilder(
            issuer, subject, public, x509.random_serial_number(), _VALID_FROM, _VALID_UNTIL
        )
        .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
        # Python 3.13 insists on the key identifiers and, for an authority, on its usage.
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
    )
    if is_authority:
        signs_certificates = x509.KeyUsage(
            digital_signature=False,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=True,
            crl_sign=False,
            encipher_only=False,
            decipher_only=False,
        )
        builder = builder.add_extension(signs_certificates, critical=True)
    else:
        hosts = x509.SubjectAlternativeName([x509.DNSName(GENERATED_HOST)])
        builder = builder.add_extension(hosts, critical=False)
    return _to_pem(builder.sign(signer, SHA256()))


def _to_pem(certificate: "x509.Certificate") -> str:
    from cryptography.hazmat.primitives.serialization import Encoding

    return certificate.public_bytes(Encoding.PEM).decode()
