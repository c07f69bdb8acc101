"""Starting the server of `corral ui`: its runs, its socket, its token and its certificate."""

import hashlib
import logging
import os
import socket
import ssl
import threading
import webbrowser
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from corral.credentials import load_or_create_token, read_token
from corral.results.catalog import RunCatalog
from corral.runtime.listeners import needs_tls
from corral.ui.connector import Connector
from corral.ui.guard import SingleUseCode
from corral.ui.server import serve
from trainer_service.core.errors import CorralError
from trainer_service.transport.address import Address
from trainer_service.transport.tls import TlsIdentity
from trainer_service.transport.tokens import TOKEN_VARIABLE, new_token

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PageOptions:
    """Where and how to serve the page.

    Attributes:
        port: None means `default_port`, or a free port if that is taken.
    """

    host: str
    port: int | None
    default_port: int
    tls_cert: Path | None
    tls_key: Path | None
    plaintext: bool
    opens_browser: bool


def serve_page(
    locations: Sequence[str], options: PageOptions, credentials: Mapping[str, Any]
) -> None:
    """Serve the page until Ctrl-C. The credentials are for the learners that the page calls."""
    catalog = _open_catalog(locations, credentials)
    address = Address("", 0).with_host(options.host.strip("[]"))
    token = _page_token()
    identity = _choose_identity(address, token, options)
    with _listen(address, options) as listening:
        scheme = "https" if identity else "http"
        host = socket.gethostname() if address.is_wildcard else address.host
        port = listening.getsockname()[1]
        url = f"{scheme}://{host}:{port}/"
        code = SingleUseCode()

        def announce() -> None:
            click.echo(f"Open {url}?token={token}")
            click.echo("Ctrl-C closes the page and leaves the runs training.")
            if options.opens_browser:
                # Other users can read a browser's command line, so it must not hold the token.
                single_use_url = f"{url}?code={code.issue()}"
                threading.Thread(target=webbrowser.open, args=[single_use_url], daemon=True).start()

        serve(
            catalog,
            listening,
            token,
            code,
            identity,
            is_loopback=address.is_loopback,
            on_start=announce,
        )


def _open_catalog(locations: Sequence[str], credentials: Mapping[str, Any]) -> RunCatalog:
    token = read_token(credentials["token_file"])
    tls = {key: credentials[key] for key in ("tls_ca", "tls_name")}
    connector = Connector(token, tls, plaintext=credentials["plaintext"])
    os.environ.pop(TOKEN_VARIABLE, None)  # Otherwise every client would send it to its own run.
    sources = [_read_location(text) for text in locations] or [Path("results")]
    for source in sources:
        if isinstance(source, str):
            connector.check(source)
    return RunCatalog(sources, connector.connect)


def _read_location(text: str) -> str | Path:
    """Return a folder as a path, and a learner's address as text."""
    # Unlike Path.is_dir, os.path.isdir does not raise for a name that is too long.
    if os.path.isdir(text):  # noqa: PTH112
        return Path(text)
    try:
        return str(Address.parse(text))
    except CorralError:
        raise CorralError(
            f"{text!r} is neither a folder nor an address like 127.0.0.1:7600."
        ) from None


def _page_token() -> str:
    """Return the page's own token, which is stored so that bookmarks keep working."""
    try:
        token, _file = load_or_create_token("corral ui")
    except CorralError:
        return new_token()
    return token


def _choose_identity(address: Address, token: str, options: PageOptions) -> TlsIdentity | None:
    if options.tls_cert and options.tls_key:
        return TlsIdentity.read(options.tls_cert, options.tls_key)
    if options.tls_cert or options.tls_key:
        raise CorralError("--tls-cert and --tls-key go together.")
    if not needs_tls(address, plaintext=options.plaintext):
        return None
    identity = TlsIdentity.generate(token)
    digest = hashlib.sha256(ssl.PEM_cert_to_DER_cert(identity.chain)).hexdigest()
    log.info("The browser will ask about the page's certificate. Its SHA-256 is %s.", digest)
    return identity


def _listen(address: Address, options: PageOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    if options.port is None:
        with suppress(OSError):
            return socket.create_server((address.bare_host, options.default_port), family=family)
    port = options.port or 0  # With 0, the system chooses a free port.
    try:
        return socket.create_server((address.bare_host, port), family=family)
    except (OSError, TypeError) as error:
        raise CorralError(f"Cannot serve on {address._replace(port=port)}: {error}.") from None
