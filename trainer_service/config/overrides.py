"""The settings that can be changed while a run trains."""

from collections.abc import Mapping
from typing import NamedTuple

from pydantic import ValidationError

from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.errors import CorralError

LIVE_SETTINGS = {
    "learning_rate": "hyperparameters.learning_rate",
    "beta": "hyperparameters.beta",
    "epsilon": "hyperparameters.epsilon",
    "max_steps": "max_steps",
}
"""The path of each changeable setting within a behaviour, by key."""


class Override(NamedTuple):
    """A value that was set during a run. It applies while the file still has `configured`."""

    value: float
    configured: float


def configured_value(settings: BehaviorSettings, key: str) -> float | None:
    """Return the value of a key of `LIVE_SETTINGS`, or None if the algorithm lacks that setting."""
    if key == "max_steps" and not settings.has_max_steps:
        return 0
    return getattr(settings.hyperparameters, key, getattr(settings, key, None))


def apply_overrides(
    settings: BehaviorSettings, overrides: Mapping[str, Override]
) -> BehaviorSettings:
    """Return the settings with the overrides, keyed as `LIVE_SETTINGS`, applied and validated.

    Raises:
        CorralError: A value is out of range.
    """
    if not overrides:
        return settings
    data = settings.model_dump()
    for key, override in overrides.items():
        section = data if key in BehaviorSettings.model_fields else data["hyperparameters"]
        section[key] = override.value
    try:
        return BehaviorSettings.model_validate(data)
    except ValidationError as failure:
        error = failure.errors()[0]
        raise CorralError(f"{error['loc'][-1]}: {error['msg']}, not {error['input']}.") from None
