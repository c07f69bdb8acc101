"""Where the `corral` command starts."""

import io
import os
import sys
from contextlib import suppress


def main() -> None:
    """Set the process up, and only then import the command line, which takes a moment."""
    users_environ = dict(os.environ)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may be outside its encoding.
    with suppress(KeyboardInterrupt):
        from corral.cli import cli

        cli(prog_name="corral", obj=users_environ)


if __name__ == "__main__":
    main()
