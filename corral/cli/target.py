"""The RUN argument and the credential options of the commands that call a learner."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import cloup

from corral.cli.completion import complete_folder
from trainer_service.transport.tokens import TOKEN_VARIABLE

if TYPE_CHECKING:
    from corral.client import Client
    from trainer_service.runs.stored_run import StoredRun

_FILE = click.Path(path_type=Path, readable=False)

run_argument = cloup.argument(
    "run", shell_complete=complete_folder, help="The run's folder, or its learner's HOST:PORT."
)

credential_options = cloup.option_group(
    "Credentials, for a learner on another machine",
    cloup.option(
        "--token-file",
        type=_FILE,
        metavar="PATH",
        help="Read the run's token from this file.  "
        f"[default: {TOKEN_VARIABLE}, or the token that was made on this machine]",
    ),
    cloup.option(
        "--tls-ca",
        type=_FILE,
        metavar="PATH",
        help="Trust this PEM certificate, for a learner that was started with --tls-cert.",
    ),
    cloup.option(
        "--tls-name",
        metavar="HOST",
        help="Expect this host name in the learner's certificate.  "
        "[default: the host in the address]",
    ),
    cloup.option(
        "--plaintext",
        is_flag=True,
        help="Connect without encryption, to a learner that was started with --plaintext.",
    ),
)


def find_ended_run(run: str) -> "StoredRun | None":
    """Return the run folder that RUN names, unless RUN is an address or the run is still live."""
    from trainer_service.runs.stored_run import StoredRun

    # Unlike Path.is_dir, os.path.isdir does not raise for a name that is too long.
    if not os.path.isdir(run):  # noqa: PTH112
        return None
    stored = StoredRun(Path(run))
    return stored if stored.live_address() is None else None


def connect(run: str, credentials: Mapping[str, Any]) -> "Client":
    """Return a client for RUN, which is an address or the folder of a live run.

    Args:
        credentials: The values that click parsed for `credential_options`.

    Raises:
        CorralError: RUN is neither an address nor a folder, or the folder's run has ended.
    """
    from corral.client import Client
    from corral.credentials import read_token

    return Client(
        run,
        token=read_token(credentials["token_file"]),
        tls_ca=credentials["tls_ca"],
        tls_name=credentials["tls_name"],
        plaintext=credentials["plaintext"],
    )
