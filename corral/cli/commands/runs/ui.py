"""`corral ui`: serve the browser page."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import cloup

from corral.cli import target
from corral.cli.completion import complete_folder
from corral.cli.help_layout import examples
from trainer_service.transport.address import LOOPBACK

_DEFAULT_PORT = 7700
_FILE = click.Path(path_type=Path, readable=False)


@cloup.command(
    epilog=examples("corral ui", "corral ui old-results 10.0.0.5:7600 --token-file token")
)
@cloup.argument(
    "locations",
    metavar="[LOCATION]...",
    nargs=-1,
    shell_complete=complete_folder,
    help="A results folder, or a learner's HOST:PORT.  [default: results]",
)
@cloup.option_group(
    "Serving the page",
    cloup.option(
        "--port",
        type=click.IntRange(0, 65535),
        metavar="PORT",
        help=f"Serve the page on this port.  [default: {_DEFAULT_PORT}, or else a free port]",
    ),
    cloup.option(
        "--no-browser", is_flag=True, help="Print the page's URL without opening a browser."
    ),
    cloup.option(
        "--host",
        default=LOOPBACK,
        show_default=True,
        metavar="HOST",
        help="Serve the page at this address. 0.0.0.0 lets other machines in, and the page is "
        "then encrypted unless you give --plaintext.",
    ),
    cloup.option(
        "--tls-cert",
        type=_FILE,
        metavar="PATH",
        help="Encrypt the page with this PEM certificate instead of a generated certificate.",
    ),
    cloup.option(
        "--tls-key",
        type=_FILE,
        metavar="PATH",
        help="Read the private key for --tls-cert from this PEM file.",
    ),
)
@target.credential_options
def ui(
    locations: Sequence[str],
    port: int | None,
    no_browser: bool,
    host: str,
    tls_cert: Path | None,
    tls_key: Path | None,
    **credentials: Any,
) -> None:
    """See and control runs in a browser.

    The page shows every run at the given locations, live or finished. Ctrl-C closes the page and
    leaves the runs training.
    """
    from corral.extras import require_extra

    require_extra("ui", "nicegui", "pyarrow")
    from corral.cli.actions.page import PageOptions, serve_page

    options = PageOptions(
        host=host,
        port=port,
        default_port=_DEFAULT_PORT,
        tls_cert=tls_cert,
        tls_key=tls_key,
        plaintext=credentials["plaintext"],
        opens_browser=not no_browser,
    )
    serve_page(locations, options, credentials)
