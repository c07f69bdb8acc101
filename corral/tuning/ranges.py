"""The values that `--search KEY=RANGE` lets a setting take."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from trainer_service.config.algorithms import HYPERPARAMETERS
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.config.network import NetworkSettings
from trainer_service.config.parsing.assignments import Assignment, parse_value
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError

_USAGE = "--search takes KEY=LOW..HIGH or KEY=A,B,C, such as learning_rate=1e-5..1e-2."
_LOG_SCALE_FROM = 9.999  # the ratio of a range's ends: ten, less rounding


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

    def __str__(self) -> str:
        return f"{self.key}={'..'.join(map(str, self.bounds or ())) or ','.join(self.choices)}"

    @property
    def is_logarithmic(self) -> bool:
        return bool(self.bounds and 0 < self.bounds[0] * _LOG_SCALE_FROM <= self.bounds[1])

    @property
    def examples(self) -> Sequence[Any]:
        """Values by which to check the range: its ends, and a fraction if one can be drawn."""
        if self.bounds and isinstance(self.bounds[0], float):
            low, high = self.bounds
            return low, high, low + (high - low) / math.pi
        return self.bounds or self.choices

    def holds(self, value: object) -> bool:
        if self.bounds is None:
            return value in self.choices
        return isinstance(value, int | float) and self.bounds[0] <= value <= self.bounds[1]


def assignments_for(values: Mapping[str, Any], settings: RunSettings) -> Iterator[Assignment]:
    """Turn a trial's values into assignments. A short key is for every behaviour."""
    sections = {f"behaviors.{name}": own for name, own in settings.behaviors.items()}
    if settings.default_settings or not sections:
        sections["default_settings"] = settings.default_settings or BehaviorSettings()
    for key, drawn in values.items():
        value = parse_value(drawn, f"--search {key}") if isinstance(drawn, str) else drawn
        if isinstance(drawn, float):
            value = float(f"{drawn:.6g}")  # Further digits would only clutter the trial's file.
        if key.partition(".")[0] in RunSettings.model_fields:
            yield key, value
        else:
            yield from ((f"{path}.{_within(own, key)}", value) for path, own in sections.items())


def _within(behavior: BehaviorSettings, key: str) -> str:
    kinds = type(behavior.hyperparameters), *HYPERPARAMETERS.values()
    if any(key in each.model_fields for each in kinds):
        return f"hyperparameters.{key}"
    return f"network_settings.{key}" if key in NetworkSettings.model_fields else key
