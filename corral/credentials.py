"""Reading the user's token, storing generated tokens, and discovering a learner's credentials."""

import hashlib
import hmac
import os
import ssl
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import click

from trainer_service.core.errors import CorralError
from trainer_service.transport.address import LOOPBACK
from trainer_service.transport.endpoints import LearnerEndpoint
from trainer_service.transport.tls import GENERATED_HOST, ca_certificate, certificate_token_name
from trainer_service.transport.tokens import TOKEN_VARIABLE, new_token, public_token_name

TOKEN_HINT = f"Give the run's token in {TOKEN_VARIABLE} or with --token-file."

_MAX_LENGTH = 1024


def expand_user(path: str | os.PathLike[str]) -> Path:
    """Expand `~`, which a shell does not do after `=`. An unknown `~user` is left unchanged."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_token(file: Path | None) -> str | None:
    """Return the token from `--token-file`, or else from `CORRAL_TOKEN`, or else None.

    Raises:
        CorralError: The file is unreadable, or the token is not a valid header value.
    """
    if file is None:
        text = os.environ.get(TOKEN_VARIABLE, "")
        return check_token(text, TOKEN_VARIABLE) if text.strip() else None
    try:
        with expand_user(file).open(encoding="utf-8-sig", errors="replace") as lines:
            return check_token(lines.read(2 * _MAX_LENGTH), str(file))
    except OSError as error:
        # Omit the path, in case the user passed the token itself by mistake.
        raise CorralError(f"Cannot read the --token-file: {error.strerror}.") from None


def check_token(text: str, source: str) -> str:
    """Strip a token's white space, and check that it is a valid header value.

    Args:
        source: Names the token's origin in the error, which never quotes the token.
    """
    token = text.strip()
    if not (token.isascii() and token.isprintable() and 0 < len(token) <= _MAX_LENGTH):
        raise CorralError(
            f"{source} must hold one line of 1 to {_MAX_LENGTH} ASCII characters (not UTF-16)."
        )
    return token


def token_file(run_key: str) -> Path:
    return token_folder() / hashlib.sha256(os.fsencode(run_key)).hexdigest()[:16]


def load_or_create_token(run_key: str) -> tuple[str, Path]:
    """Return a run's stored token and its file, generating both on first use.

    Args:
        run_key: Identifies the run, and must be the same on every resume.

    Raises:
        CorralError: The file cannot be written.
    """
    path = token_file(run_key)
    return _load_or_create_secret(path), path


def sign(content: bytes) -> str:
    """Sign with this user's secret key, or raise `CorralError` if the key cannot be stored."""
    key = _load_or_create_secret(token_folder().with_name("signing-key"))
    return hmac.new(key.encode(), content, hashlib.sha256).hexdigest()


def _load_or_create_secret(path: Path) -> str:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Set the mode on creation, so that other users can never open the file.
        with open(path, "a", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if not file.tell():
                file.write(new_token() + "\n")
    except OSError as error:
        raise CorralError(
            f"Cannot keep a token in {path}: {error.strerror}. Set {TOKEN_VARIABLE} instead."
        ) from None
    return check_token(path.read_text(), str(path))


def find_stored_token(name: str) -> str | None:
    """Return the stored token whose public name is `name`, if there is one."""
    if not name:
        return None
    for path in token_folder().glob("*"):
        with suppress(CorralError):
            token = read_token(path)
            if token and public_token_name(token) == name:
                return token
    return None


def token_folder() -> Path:
    return Path(click.get_app_dir("corral"), "tokens")


def discover_endpoint(endpoint: LearnerEndpoint, timeout_s: float) -> LearnerEndpoint:
    """Find the token and TLS authority for a learner. Beyond loopback, TLS is always used.

    A learner on loopback that shows no certificate must prove that it knows the token instead.

    The certificate that is read here is not verified, and serves only to choose a token. The token
    then decides which certificate the real connection trusts.

    Args:
        endpoint: An endpoint without `tls_ca`, which has a token only if the user gave one.
        timeout_s: The limit for reading the certificate.

    Raises:
        CorralError: The learner needs credentials that this machine lacks.
    """
    address = endpoint.address.dialable
    token = endpoint.token
    try:
        certificate = ssl.get_server_certificate(
            (address.bare_host, address.port), timeout=timeout_s
        )
        name = certificate_token_name(certificate)
    except (OSError, ValueError):  # The learner is plaintext, down, or behind a proxy.
        if address.is_loopback:
            # Given the name localhost, gRPC might call another program on that port of ::1.
            numeric = address.with_host(LOOPBACK) if address.host == "localhost" else address
            return replace(endpoint, address=numeric, asks_for_proof=True)
    else:
        if name is None:
            raise CorralError(
                f"The run at {endpoint.address} has its own certificate. Give --tls-ca."
            )
        token = token or find_stored_token(name)
        if token is None:
            raise CorralError(f"The run at {endpoint.address} needs a token. {TOKEN_HINT}")
    authority = ca_certificate(token or new_token())  # Without a token, trust no certificate.
    return replace(endpoint, token=token, tls_ca=authority, tls_name=GENERATED_HOST)
