"""How the commands that call a run are told which, and how to get in."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from corral.client import Client, expect_learner
from corral.credentials import given_token
from trainer_service.core.errors import CorralError
from trainer_service.storage.run_folder import RunFolder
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
    """Declare the argument `run` and the credentials."""
    return [click.Argument(["run"]), *CREDENTIALS]


def ended_run(run: str) -> RunFolder | None:
    """Return the folder that the user named, if it is a folder and no learner has it.

    Args:
        run: An address or a folder.
    """
    folder = _folder(run)
    return folder if folder and folder.live_address() is None else None


def connect(run: str, credentials: Mapping[str, Any]) -> Client:
    """Get ready to call a live run.

    Args:
        run: An address or a folder.
        credentials: What click parsed for `CREDENTIALS`.

    Raises:
        CorralError: It is neither, or its run has ended.
    """
    address = run
    if folder := _folder(run):
        if not (address := folder.live_address() or ""):
            raise CorralError(f"No run is live in {run}.")
    elif ":" not in run:
        raise CorralError(f"{run!r} is neither a run's folder nor an address like 127.0.0.1:7600.")
    options = {key: credentials[key] for key in ("tls_ca", "tls_name", "plaintext")}
    client = Client(address, token=given_token(credentials["token_file"]), **options)
    if folder:
        expect_learner(client, folder.lease.holder_id())
    return client


def _folder(run: str) -> RunFolder | None:
    # Unlike Path.is_dir, this does not raise for a name that is too long.
    return RunFolder.at(Path(run)) if os.path.isdir(run) else None  # noqa: PTH112
