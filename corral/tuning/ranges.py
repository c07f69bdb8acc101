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
_LOG_SCALE_RATIO = 9.999  # Ends that are ten times apart, less rounding, get a logarithmic scale.


class Range(NamedTuple):
    """The values that one setting may take: any number between two bounds, or some choices.

    Attributes:
        key: The setting, as the user wrote it.
        choices: Each is YAML text, as `--set` takes it.
    """

    key: str
    bounds: tuple[int, int] | tuple[float, float] | None = None
    choices: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Range":
        key, _, values = (part.strip() for part in text.partition("="))
        if ".." in values and "," not in values:
            bounds = _parse_bounds(values)
            if not key or bounds is None:
                raise CorralError(f"{text!r} needs two numbers, the lower one first. {_USAGE}")
            return cls(key, bounds)
        choices = tuple(dict.fromkeys(choice.strip() for choice in values.split(",")))
        if not key or len(choices) < 2 or "" in choices:
            raise CorralError(f"{text!r} has no choice of values. {_USAGE}")
        return cls(key, choices=choices)

    def __str__(self) -> str:
        if self.bounds is None:
            return f"{self.key}={','.join(self.choices)}"
        low, high = self.bounds
        return f"{self.key}={low}..{high}"

    @property
    def is_logarithmic(self) -> bool:
        if self.bounds is None:
            return False
        low, high = self.bounds
        return low > 0 and high >= low * _LOG_SCALE_RATIO

    @property
    def examples(self) -> Sequence[Any]:
        """Values by which to check the range: its ends, and a fraction if one can be drawn."""
        if self.bounds is None:
            return self.choices
        low, high = self.bounds
        if isinstance(low, int):
            return low, high
        fraction = low + (high - low) / math.pi  # The midpoint could be a whole number.
        return low, high, fraction

    def holds(self, value: object) -> bool:
        if self.bounds is None:
            return value in self.choices
        return isinstance(value, int | float) and self.bounds[0] <= value <= self.bounds[1]


def _parse_bounds(text: str) -> tuple[int, int] | tuple[float, float] | None:
    """Parse `LOW..HIGH`, or return None unless these are two finite numbers in rising order."""
    low, _, high = text.partition("..")
    are_whole = all(end.strip().lstrip("-").isdecimal() for end in (low, high))
    try:
        if not -math.inf < float(low) < float(high) < math.inf:
            return None
        return (int(low), int(high)) if are_whole else (float(low), float(high))
    except ValueError:
        return None


def assignments_for(values: Mapping[str, Any], settings: RunSettings) -> Iterator[Assignment]:
    """Turn a trial's values into assignments. A short key is for every behaviour."""
    sections = {f"behaviors.{name}": own for name, own in settings.behaviors.items()}
    if settings.default_settings or not sections:
        sections["default_settings"] = settings.default_settings or BehaviorSettings()
    for key, drawn in values.items():
        value = _setting_value(key, drawn)
        if key.partition(".")[0] in RunSettings.model_fields:
            yield key, value
        else:
            for section, behavior in sections.items():
                yield f"{section}.{_path_in_behavior(behavior, key)}", value


def _setting_value(key: str, drawn: str | float) -> Any:
    if isinstance(drawn, str):
        return parse_value(drawn, f"--search {key}")
    if isinstance(drawn, float):
        return float(f"{drawn:.6g}")  # Further digits would only clutter the trial's file.
    return drawn


def _path_in_behavior(behavior: BehaviorSettings, key: str) -> str:
    """Add the prefix that a hyperparameter or a network setting may go without."""
    kinds = type(behavior.hyperparameters), *HYPERPARAMETERS.values()
    if any(key in each.model_fields for each in kinds):
        return f"hyperparameters.{key}"
    return f"network_settings.{key}" if key in NetworkSettings.model_fields else key
