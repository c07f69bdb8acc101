"""Where a user's tokens come from, and the private folder that keeps the generated ones."""

import hashlib
import os
import ssl
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import click

from trainer_service.core.errors import CorralError
from trainer_service.transport.endpoints import LearnerEndpoint
from trainer_service.transport.tls import GENERATED_HOST, authority_of, token_name_in
from trainer_service.transport.tokens import TOKEN_VARIABLE, new_token, public_token_name

_MAX_LENGTH = 1024


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expand `~`, which a shell leaves alone after `=`. An unknown user's is left as it is.

    Args:
        path: Of a token, a certificate or a key.
    """
    return Path(os.path.expanduser(path))  # noqa: PTH111


def given_token(file: Path | None) -> str | None:
    """Return the token in a file, or else in the environment, if there is one.

    Args:
        file: `--token-file`.

    Raises:
        CorralError: It cannot be read, or could not go into a header.
    """
    if file is None:
        text = os.environ.get(TOKEN_VARIABLE, "")
        return check_token(text, TOKEN_VARIABLE) if text.strip() else None
    try:
        with user_path(file).open(encoding="utf-8-sig", errors="replace") as lines:
            return check_token(lines.read(2 * _MAX_LENGTH), str(file))
    except OSError as error:
        # Not the path, in case the token itself was given in its place.
        raise CorralError(f"Cannot read the --token-file: {error.strerror}.") from None


def check_token(text: str, source: str) -> str:
    """Return a token without the white space around it.

    Args:
        text: As the user gave it.
        source: Where, for a message, which never quotes the token.

    Raises:
        CorralError: It could not go into a header.
    """
    token = text.strip()
    if not (token.isascii() and token.isprintable() and 0 < len(token) <= _MAX_LENGTH):
        raise CorralError(
            f"{source} must hold one line of 1 to {_MAX_LENGTH} ASCII characters (not UTF-16)."
        )
    return token


def keep_token(run: str) -> tuple[str, Path]:
    """Return a run's token and its file, making both the first time.

    Args:
        run: Says which, in the same words whenever it is resumed.

    Raises:
        CorralError: The file cannot be written.
    """
    path = _folder() / hashlib.sha256(os.fsencode(run)).hexdigest()[:16]
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Created with its mode, so that there is no moment at which others could open it.
        with open(path, "a", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if not file.tell():
                file.write(new_token() + "\n")
    except OSError as error:
        raise CorralError(
            f"Cannot keep a token in {path}: {error.strerror}. Set {TOKEN_VARIABLE} instead."
        ) from None
    return check_token(path.read_text(), str(path)), path


def find_token(name: str) -> str | None:
    """Look among the kept tokens.

    Args:
        name: Of the one that a learner asks for.
    """
    for path in _folder().glob("*") if name else ():
        with suppress(CorralError):
            if (token := given_token(path)) and public_token_name(token) == name:
                return token
    return None


def _folder() -> Path:
    return Path(click.get_app_dir("corral"), "tokens")


GIVE_THE_TOKEN = f"Give its own in {TOKEN_VARIABLE} or --token-file."


def discover(remote: LearnerEndpoint, timeout_s: float) -> LearnerEndpoint:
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
