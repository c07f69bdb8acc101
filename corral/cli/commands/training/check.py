"""`corral check`: validate a configuration, and print the resolved settings."""

import logging
from itertools import filterfalse
from pathlib import Path

import click

from corral.cli.display.logs import show_logs
from corral.cli.run_flags import SET
from corral.runtime.preflight import (
    find_preflight_errors,
    load_local_plugins,
    warn_of_implausible_settings,
)
from trainer_service.config.loading import load_configuration
from trainer_service.core import plugins

log = logging.getLogger(__name__)


@click.command(
    params=[SET],
    short_help="Check a configuration, and print it with every default filled in.",
    help="Check CONFIG, an ML-Agents YAML file, without starting anything. The resolved settings "
    "go to standard output, as a file in today's format, and warnings to standard error.",
)
@click.argument("config", type=click.Path(path_type=Path, readable=False))
def check(config: Path, assignments: tuple[str, ...]) -> None:
    show_logs(to_stderr=True)
    configuration = load_configuration(config, assignments=assignments, is_users_own=True)
    # Write bytes, since a redirected file must be UTF-8 whatever the locale's encoding.
    click.echo(configuration.settings.to_yaml().encode(), nl=False)
    warn_of_implausible_settings(configuration)
    for errors in find_preflight_errors(configuration):
        for error in errors:
            log.warning("%s", error)
    load_local_plugins(settings := configuration.settings)
    for kind, names in (
        (plugins.STATS_WRITERS, settings.stats_writers),
        (plugins.SIDE_CHANNELS, settings.env_settings.side_channels),
    ):
        for name in sorted(
            filterfalse(plugins.is_local, names.keys() - kind.names)
        ):  # The run's host may have the plugin.
            log.warning("No %s %r is installed here.", kind.noun, name)
