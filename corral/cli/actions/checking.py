"""The warnings of `corral check`."""

import logging

from corral.runtime.preflight import (
    find_preflight_errors,
    load_local_plugins,
    warn_of_implausible_settings,
)
from trainer_service.config.loading import Configuration
from trainer_service.config.run import RunSettings
from trainer_service.core import plugins

log = logging.getLogger(__name__)


def warn_of_problems(configuration: Configuration) -> None:
    """Log what `corral train` would warn of or refuse.

    A missing file or plugin is only a warning, since the machine that trains may have it.
    """
    warn_of_implausible_settings(configuration)
    for errors in find_preflight_errors(configuration):
        for error in errors:
            log.warning("%s", error)
    load_local_plugins(configuration.settings)
    _warn_of_missing_plugins(configuration.settings)


def _warn_of_missing_plugins(settings: RunSettings) -> None:
    for kind, wanted in (
        (plugins.STATS_WRITERS, settings.stats_writers),
        (plugins.SIDE_CHANNELS, settings.env_settings.side_channels),
    ):
        for name in sorted(wanted.keys() - kind.names):
            if not plugins.is_local(name):
                log.warning("No %s %r is installed here.", kind.noun, name)
