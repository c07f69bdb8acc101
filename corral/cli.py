"""The `corral` command."""

import os
import sys

import click

from corral.commands.play import play
from corral.commands.stats import stats
from corral.commands.train import train
from corral.terminal import printable, show_logs
from trainer_service.core.errors import CorralError


@click.group(
    commands=[train, stats, play], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="corral", prog_name="corral")
def cli() -> None:
    """Train Unity ML-Agents environments."""


def main() -> None:
    """Run the command line, showing a user's mistake as a message and not a traceback."""
    users_environ = dict(os.environ)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    show_logs()
    try:
        cli(prog_name="corral", obj=users_environ)
    except CorralError as error:
        click.echo(f"Error: {printable(str(error))}", err=True)
        sys.exit(1)
