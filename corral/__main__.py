"""Where the `corral` command starts."""

import io
import os
import sys
from contextlib import suppress
from pathlib import Path

import corral


def main() -> None:
    """Set the process up before the commands are imported, and then run the command line."""
    users_environ = dict(os.environ)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    _open_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may be outside its encoding.
    try:
        corral._check_workers_not_shadowed()
    except corral.CorralError as error:
        sys.exit(f"Error: {error}")
    with suppress(KeyboardInterrupt):
        from corral.cli.main import cli

        cli(prog_name="corral", obj=users_environ)


def _open_closed_streams() -> None:
    """Open the null device in place of each closed standard stream.

    Otherwise a checkpoint's file could get that stream's descriptor, and receive printed text.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115


if __name__ == "__main__":
    main()
