"""Checks, made before a run starts, for errors such as unreadable demonstration files."""

import logging
from collections.abc import Iterator

from trainer_service.config.behavior import BehaviorSettings, SettingPath
from trainer_service.config.loading import Configuration
from trainer_service.core.errors import CorralError
from trainer_service.demos.loading import read_recordings

log = logging.getLogger(__name__)


def find_preflight_errors(configuration: Configuration) -> list[list[str]]:
    """Return each behaviour's error messages, which name the line of the configuration.

    If the configuration lists no behaviours, `default_settings` is checked instead.
    """
    settings = configuration.settings
    sections: dict[SettingPath, BehaviorSettings] = {
        ("behaviors", name): behavior for name, behavior in settings.behaviors.items()
    }
    if not sections and settings.default_settings is not None:
        sections["default_settings",] = settings.default_settings
    return [list(_demo_errors(configuration, keys, each)) for keys, each in sections.items()]


def check_preflight(configuration: Configuration) -> None:
    """Raise `CorralError` if every behaviour has an error, and otherwise only warn.

    One file often serves many scenes, so a behaviour that has an error may never appear.
    """
    by_behavior = find_preflight_errors(configuration)
    messages = dict.fromkeys(message for errors in by_behavior for message in errors)
    if by_behavior and all(by_behavior):
        raise CorralError("\n".join(messages))
    for message in messages:
        log.warning("%s The run will stop if that behavior appears.", message)


def _demo_errors(
    config: Configuration, section: SettingPath, behavior: BehaviorSettings
) -> Iterator[str]:
    for keys, path in behavior.demo_paths.items():
        try:
            read_recordings(path)
        except CorralError as error:
            yield f"{config.origin(*section, *keys)}: {error}"
