"""`corral ui`: serve the browser page."""

import hashlib
import logging
import os
import socket
import ssl
import threading
import webbrowser
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from corral.cli import run_flags, target
from corral.credentials import load_or_create_token, read_token
from corral.extras import require_extra
from corral.runtime.listeners import needs_tls
from trainer_service.core.errors import CorralError
from trainer_service.transport.address import LOOPBACK, Address
from trainer_service.transport.tls import TlsIdentity
from trainer_service.transport.tokens import TOKEN_VARIABLE, new_token

log = logging.getLogger(__name__)

_DEFAULT_PORT = 7700


@click.command(
    params=list(target.CREDENTIALS),
    short_help="See and steer runs in a browser.",
    help="Serve a page that shows every run in some results folders, or at some learners' "
    "addresses.  [default: results]",
)
@click.argument("locations", metavar="[RESULTS_FOLDER or ADDRESS]...", nargs=-1)
@click.option(
    "--port", type=click.IntRange(0, 65535), help=f"[default: {_DEFAULT_PORT}, or else a free one]"
)
@click.option(
    "--host",
    default=LOOPBACK,
    show_default=True,
    help="Beyond loopback the page uses TLS, unless --plaintext.",
)
@click.option(
    "--tls-cert", type=run_flags.FILE, metavar="PATH", help="The page's own PEM certificate."
)
@click.option("--tls-key", type=run_flags.FILE, metavar="PATH", help="That certificate's key.")
@click.option("--no-browser", is_flag=True, help="Only print the URL.")
def ui(
    locations: Sequence[str], port: int | None, host: str, no_browser: bool, **options: Any
) -> None:
    require_extra("ui", "nicegui", "pyarrow")
    from corral.results.catalog import RunCatalog
    from corral.ui.connector import Connector
    from corral.ui.guard import SingleUseCode
    from corral.ui.server import serve

    tls = {key: options[key] for key in ("tls_ca", "tls_name")}
    connector = Connector(read_token(options["token_file"]), tls, plaintext=options["plaintext"])
    os.environ.pop(TOKEN_VARIABLE, None)  # Else every client would take it for its run's token.
    found = list(map(_read_location, locations)) or [Path("results")]
    for learner in (each for each in found if isinstance(each, str)):
        connector.check(learner)
    address = Address("", 0).with_host(host.strip("[]"))
    token = _page_token()
    identity = _choose_identity(address, token, options)
    with _listen(address, port) as listening:
        shown = address.with_host(socket.gethostname()) if address.is_wildcard else address
        url = f"{'https' if identity else 'http'}://{shown.host}:{listening.getsockname()[1]}/"
        code = SingleUseCode()

        def announce() -> None:
            click.echo(f"Open {url}?token={token}\nCtrl-C ends the page, and no run.")
            if not no_browser:  # Other users can read a browser's command line.
                once = f"{url}?code={code.issue()}"
                threading.Thread(target=webbrowser.open, args=[once], daemon=True).start()

        serve(
            RunCatalog(found, connector.connect),
            listening,
            token,
            code,
            identity,
            is_loopback=address.is_loopback,
            on_start=announce,
        )


def _read_location(text: str) -> str | Path:
    if os.path.isdir(text):  # noqa: PTH112
        return Path(text)
    try:
        return str(Address.parse(text))
    except CorralError:
        raise CorralError(
            f"{text!r} is neither a folder nor an address like 127.0.0.1:7600."
        ) from None


def _page_token() -> str:
    """The token lasts, so that bookmarks go on working. It is not that of any learner."""
    try:
        return load_or_create_token("corral ui")[0]
    except CorralError:
        return new_token()


def _choose_identity(
    address: Address, token: str, options: Mapping[str, Any]
) -> TlsIdentity | None:
    cert = options["tls_cert"]
    key = options["tls_key"]
    if (cert is None) != (key is None):
        raise CorralError("--tls-cert and --tls-key go together.")
    if cert is not None:
        return TlsIdentity.read(cert, key)
    if not needs_tls(address, plaintext=options["plaintext"]):
        return None
    identity = TlsIdentity.generate(token)
    digest = hashlib.sha256(ssl.PEM_cert_to_DER_cert(identity.chain)).hexdigest()
    log.info("The browser will ask about the page's certificate. Its SHA-256 is %s.", digest)
    return identity


def _listen(address: Address, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    if port is None:
        with suppress(OSError):
            return socket.create_server((address.bare_host, _DEFAULT_PORT), family=family)
    try:
        return socket.create_server((address.bare_host, port or 0), family=family)
    except (OSError, TypeError) as error:
        raise CorralError(f"Cannot serve on {address._replace(port=port or 0)}: {error}.") from None
