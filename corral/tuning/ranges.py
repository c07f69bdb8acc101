"""The values that `--search KEY=RANGE` lets a setting take."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from trainer_service.config.algorithms import HYPERPARAMETERS
from trainer_service.config.network import NetworkSettings
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError

_USAGE = "--search takes KEY=LOW..HIGH or KEY=A,B,C, such as learning_rate=1e-5..1e-2."
_LOG_SCALE_FROM = 10  # the ratio of a range's ends


class Range(NamedTuple):
    """Either two bounds or some choices.

    Attributes:
        key: As the user wrote it.
        choices: As YAML text, as `--set` takes it.
    """

    key: str
    bounds: tuple[int, int] | tuple[float, float] | None = None
    choices: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Range":
        key, equals, values = (part.strip() for part in text.partition("="))
        low, dots, high = values.partition("..")
        if not dots or "," in values:
            choices = tuple(dict.fromkeys(each.strip() for each in values.split(",")))
            if key and equals and len(choices) > 1 and all(choices):
                return cls(key, choices=choices)
            raise CorralError(f"{text!r} has no choice of values. {_USAGE}")
        try:
            are_whole = all(each.strip().lstrip("-").isdecimal() for each in (low, high))
            bounds = (int(low), int(high)) if are_whole else (float(low), float(high))
            if key and -math.inf < float(bounds[0]) < float(bounds[1]) < math.inf:
                return cls(key, bounds)
        except (ValueError, OverflowError):
            pass
        raise CorralError(f"{text!r} needs two numbers, the lower one first. {_USAGE}")

    @property
    def is_logarithmic(self) -> bool:
        return bool(self.bounds and 0 < self.bounds[0] * _LOG_SCALE_FROM <= self.bounds[1])

    @property
    def extremes(self) -> Sequence[Any]:
        return self.bounds or self.choices


def assignments_for(values: Mapping[str, Any], settings: RunSettings) -> Iterator[str]:
    """Turn a trial's values into `--set` arguments. A short key is for every behaviour."""
    sections = [f"behaviors.{name}" for name in settings.behaviors] or ["default_settings"]
    for key, value in values.items():
        # YAML 1.1 reads 1e-05 as text, and 1.0e-05 as a number.
        text = f"{value:.3e}" if isinstance(value, float) else value
        if key.partition(".")[0] in RunSettings.model_fields:
            yield f"{key}={text}"
        else:
            yield from (f"{section}.{_within_behavior(key)}={text}" for section in sections)


def _within_behavior(key: str) -> str:
    if any(key in each.model_fields for each in HYPERPARAMETERS.values()):
        return f"hyperparameters.{key}"
    return f"network_settings.{key}" if key in NetworkSettings.model_fields else key
