"""Environment parameters: constants, samplers and curricula."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from trainer_service.config.base import AnyCase, Count, Float32, Int32, SettingError, Settings
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import Sampler
from trainer_service.core.stats.episode_stats import ELO

_MAX_NAME_LENGTH = 256
_MAX_FLOAT32 = 3.4e38
_KEYS_BY_SAMPLER = {
    "constant": ("value",),
    "uniform": ("min_value", "max_value"),
    "gaussian": ("mean", "st_dev"),
    "multirangeuniform": ("intervals",),
    "choice": ("values",),
}


def check_parameter(name: str, value: float) -> None:
    """Raise `CorralError` if Unity could not read a name or a value that a command was given."""
    if not (name.isascii() and name.isprintable() and 0 < len(name) <= _MAX_NAME_LENGTH):
        raise CorralError(f"A parameter's name must be 1 to {_MAX_NAME_LENGTH} ASCII characters.")
    if not abs(value) <= _MAX_FLOAT32:
        raise CorralError(f"{value} is not a number that Unity's 32-bit floats can hold.")


class SamplerParameters(Settings):
    """The parameters of all sampler types. `_KEYS_BY_SAMPLER` lists those that each type uses."""

    seed: Int32 = -1
    value: Float32 = 0.0
    min_value: Float32 = 0.0
    max_value: Float32 = 1.0
    mean: Float32 = 1.0
    st_dev: Annotated[Float32, Field(ge=0)] = 1.0
    intervals: tuple[tuple[Float32, Float32], ...] = Field(default=((0.0, 1.0),), min_length=1)
    values: tuple[Float32, ...] = Field(default=(0.0,), min_length=1, max_length=10_000)


class SamplerSettings(Settings):
    """A parameter's distribution. A number is short for a constant, and a list for a choice."""

    sampler_type: Annotated[
        Literal["constant", "uniform", "gaussian", "multirangeuniform", "choice"], AnyCase
    ]
    sampler_parameters: SamplerParameters

    @property
    def values(self) -> tuple[float, ...]:
        """The sampler's parameters, as one flat list."""
        numbers = self.sampler_parameters
        if self.sampler_type == "choice":
            return numbers.values
        if self.sampler_type == "multirangeuniform":
            return tuple(bound for interval in numbers.intervals for bound in interval)
        return tuple(getattr(numbers, key) for key in _KEYS_BY_SAMPLER[self.sampler_type])

    def for_unity(self, default_seed: int) -> Sampler:
        seed = self.sampler_parameters.seed
        seed = default_seed if seed == -1 else seed
        if self.sampler_type == "choice":
            return Sampler("multirangeuniform", _narrowest_intervals(self.values), seed)
        return Sampler(self.sampler_type, self.values, seed)

    def describe(self) -> str:
        """Format the sampler briefly, such as `4.5` or `uniform(0.5, 10)`."""
        numbers = ", ".join(f"{value:g}" for value in self.values)
        return numbers if self.sampler_type == "constant" else f"{self.sampler_type}({numbers})"

    @model_serializer
    def _serialize_used_keys(self) -> dict[str, Any]:
        keys = {"seed", *_KEYS_BY_SAMPLER[self.sampler_type]}
        numbers = self.sampler_parameters.model_dump(mode="json", include=keys)
        return {"sampler_type": self.sampler_type, "sampler_parameters": numbers}

    @model_validator(mode="before")
    @classmethod
    def _read_short_forms(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return data
        if data == []:
            raise ValueError("the list has no values to choose from")
        if isinstance(data, list):
            return {"sampler_type": "choice", "sampler_parameters": {"values": data}}
        return {"sampler_type": "constant", "sampler_parameters": {"value": data}}

    @model_validator(mode="after")
    def _check_numbers(self) -> Self:
        expected = _KEYS_BY_SAMPLER[self.sampler_type]
        if extra := self.sampler_parameters.model_fields_set - {"seed", *expected}:
            raise SettingError(
                f"a {self.sampler_type} sampler takes {' and '.join(expected)}, not {min(extra)}",
                "sampler_parameters",
                min(extra),
            )
        if self.sampler_type in ("uniform", "multirangeuniform"):
            for low, high in zip(self.values[::2], self.values[1::2], strict=True):
                if low > high:
                    raise ValueError(f"the minimum {low:g} is above the maximum {high:g}")
        return self


def _narrowest_intervals(values: tuple[float, ...]) -> tuple[float, ...]:
    """Return the bounds of equally wide intervals, which Unity then picks equally often.

    Unity weights intervals by their width in 32-bit floats, so they cannot be points. Each lies on
    the far side of its value from zero, so that a cast to `int` gives the value.
    """
    points = np.array(values, np.float32)
    width = np.spacing(max(np.abs(points).max(), np.float32(1e-30)))
    ends = np.where(points < 0, points - width, points + width)
    return tuple(np.sort([points, ends], axis=0).T.ravel().tolist())


class CompletionCriteria(Settings):
    """The condition that ends a lesson."""

    ignores_unknown_keys = True

    behavior: str
    measure: Annotated[Literal["reward", "progress", "elo", "stat"], AnyCase] = "reward"
    threshold: float = 0.0
    min_lesson_length: Count = 0
    signal_smoothing: bool = True
    require_reset: bool = False
    stat: str | None = None
    below: bool = False

    @property
    def tag(self) -> str | None:
        """The tag of the statistic to measure, or None for `reward` and `progress`."""
        return ELO if self.measure == "elo" else self.stat

    @model_serializer(mode="wrap")
    def _omit_unset_corral_keys(self, serialize: SerializerFunctionWrapHandler) -> Any:
        data = serialize(self)
        return {key: value for key, value in data.items() if value or key not in ("stat", "below")}

    @model_validator(mode="after")
    def _check_threshold(self) -> Self:
        if self.measure == "progress" and not 0 <= self.threshold <= 1:
            raise SettingError("a threshold on progress must be between 0 and 1", "threshold")
        if (self.measure == "stat") != bool(self.stat):
            raise SettingError("`measure: stat` and `stat: ITS TAG` go together", "measure", "stat")
        return self


class LessonSettings(Settings):
    """One stage of a curriculum."""

    name: str
    value: SamplerSettings
    completion_criteria: CompletionCriteria | None = None


class ParameterSettings(Settings):
    """One environment parameter. A number or a sampler is short for a curriculum of one lesson."""

    curriculum: tuple[LessonSettings, ...] = Field(min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _read_value_as_one_lesson(cls, data: Any) -> Any:
        if isinstance(data, dict) and "curriculum" in data:
            return data
        return {"curriculum": [{"name": "default", "value": data}]}

    @field_validator("curriculum")
    @classmethod
    def _check_completion_criteria(
        cls, lessons: tuple[LessonSettings, ...]
    ) -> tuple[LessonSettings, ...]:
        for number, lesson in enumerate(lessons[:-1]):
            if lesson.completion_criteria is None:
                raise SettingError(
                    f"lesson {lesson.name!r} needs completion_criteria, since it is not the last",
                    number,
                    "name",
                )
        return lessons
