"""What would stop a valid configuration's behaviours from training, found without starting one."""

import logging
from collections.abc import Iterator

from trainer_service.config.behavior import BehaviorSettings, Keys
from trainer_service.config.loading import Configuration
from trainer_service.core.errors import CorralError
from trainer_service.demos.library import read_recordings

log = logging.getLogger(__name__)


def find_preflight_errors(configuration: Configuration) -> list[list[str]]:
    """List each behaviour's obstacles, as messages that point at a line.

    Args:
        configuration: If it lists no behaviours, `default_settings` stands for them.
    """
    settings = configuration.settings
    sections: dict[Keys, BehaviorSettings] = {
        ("behaviors", name): behavior for name, behavior in settings.behaviors.items()
    }
    if not sections and settings.default_settings is not None:
        sections["default_settings",] = settings.default_settings
    return [
        [f"{configuration.origin(*section, *keys)}: {error}" for keys, error in _obstacles(own)]
        for section, own in sections.items()
    ]


def refuse_if_nothing_can_train(configuration: Configuration) -> None:
    """Fail at once if every behaviour would. One file often serves many scenes, so else only warn.

    Args:
        configuration: The run's.

    Raises:
        CorralError: Every behaviour has an obstacle.
    """
    by_behavior = find_preflight_errors(configuration)
    messages = dict.fromkeys(message for obstacles in by_behavior for message in obstacles)
    if by_behavior and all(by_behavior):
        raise CorralError("\n".join(messages))
    for message in messages:
        log.warning("%s The run will stop if that behavior appears.", message)


def _obstacles(behavior: BehaviorSettings) -> Iterator[tuple[Keys, CorralError]]:
    for keys, path in behavior.demo_paths.items():
        try:
            read_recordings(path)
        except CorralError as error:
            yield keys, error
