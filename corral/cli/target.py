"""The RUN argument and the credential options of the commands that call a learner."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from corral.client import Client
from corral.credentials import read_token
from trainer_service.runs.stored_run import StoredRun
from trainer_service.transport.tokens import TOKEN_VARIABLE

_FILE = click.Path(path_type=Path, readable=False)

CREDENTIALS = (
    click.Option(
        ["--token-file"],
        type=_FILE,
        metavar="PATH",
        help=f"The run's token.  [default: {TOKEN_VARIABLE}, or the one made on this machine]",
    ),
    click.Option(
        ["--tls-ca"], type=_FILE, metavar="PATH", help="Trust this PEM file, for a --tls-cert."
    ),
    click.Option(
        ["--tls-name"],
        metavar="HOST",
        help="The host in the learner's certificate, if it is not the address's.",
    ),
    click.Option(["--plaintext"], is_flag=True, help="For a learner that has that flag."),
)
RUN_HELP = "RUN is the learner's HOST:PORT, or the run's folder."


def parameters() -> list[click.Parameter]:
    """Declare the RUN argument and the credential options."""
    return [click.Argument(["run"]), *CREDENTIALS]


def find_ended_run(run: str) -> StoredRun | None:
    """Return the run folder that RUN names, unless RUN is an address or the run is still live."""
    # Unlike Path.is_dir, this does not raise for a name that is too long.
    folder = StoredRun(Path(run)) if os.path.isdir(run) else None  # noqa: PTH112
    return folder if folder and folder.live_address() is None else None


def connect(run: str, credentials: Mapping[str, Any]) -> Client:
    """Return a client for RUN, which is an address or the folder of a live run.

    Args:
        credentials: The values that click parsed for `CREDENTIALS`.

    Raises:
        CorralError: RUN is neither an address nor a folder, or the folder's run has ended.
    """
    options = {key: credentials[key] for key in ("tls_ca", "tls_name", "plaintext")}
    return Client(run, token=read_token(credentials["token_file"]), **options)
