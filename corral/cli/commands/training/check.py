"""`corral check`: validate a configuration, and print the resolved settings."""

from pathlib import Path

import click
import cloup

from corral.cli import run_flags
from corral.cli.display.logs import show_logs
from corral.cli.help_layout import examples


@cloup.command(
    params=run_flags.flags_of("check"),
    epilog=examples(
        "corral check config.yaml",
        "corral check config.yaml --set behaviors.Ball.max_steps=1e6 > full.yaml",
    ),
)
@cloup.argument(
    "config", type=click.Path(path_type=Path, readable=False), help="An ML-Agents YAML file."
)
def check(config: Path, assignments: tuple[str, ...]) -> None:
    """Check a configuration, and print it with every default.

    This command starts no training. The settings go to standard output, as a YAML file in the
    current format. Warnings go to standard error.
    """
    from corral.cli.actions.checking import warn_of_problems
    from trainer_service.config.loading import load_configuration

    show_logs(to_stderr=True)
    configuration = load_configuration(config, assignments=assignments, is_users_own=True)
    # Write bytes, since a redirected file must be UTF-8 whatever the locale's encoding.
    click.echo(configuration.settings.to_yaml().encode(), nl=False)
    warn_of_problems(configuration)
