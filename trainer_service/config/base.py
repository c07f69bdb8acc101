"""The base class and field types of all settings."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

_INT32_MAX = 2**31 - 1
_FLOAT32_MAX = 3.4e38
_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_TIME_PART = r"(\d{1,12}(?:\.\d{1,12})?) ?([dhms]) ?"
_MAX_COUNT = 2**53  # Beyond any run's counts, and still exact in NumPy and JSON.


class Settings(BaseModel):
    """A section of the configuration: frozen, and strict about its keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )
    ignores_unknown_keys: ClassVar[bool] = False
    """ML-Agents ignores unknown keys in some sections, so files that work there may have some."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_mark_unknown_keys(cls, data: Any) -> Any:
        """Give a null key its default, as for a section whose lines are all commented out."""
        if not isinstance(data, dict):
            return {} if data is None else data
        if cls.model_config["extra"] == "allow":
            return data
        fields = cls.model_fields
        known = {key: value for key, value in data.items() if key in fields and value is not None}
        unknown = {key: UnknownKey(cls) for key in data if key not in fields}
        return known | unknown


@dataclass(frozen=True)
class UnknownKey:
    """Replaces an unknown key's value, so that the validation error carries the section."""

    section: type[Settings]


class SettingError(ValueError):
    """An error from a section's validator that points at one setting inside the section."""

    def __init__(self, message: str, *keys: str | int) -> None:
        """`keys` is the path from the section to the setting."""
        super().__init__(message)
        self.keys = keys


def nearest_name(name: str, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the valid name most like `name`, if the similarity (0 to 1) reaches `cutoff`."""
    by_lower = {each.lower(): each for each in valid}
    nearest = get_close_matches(name.strip().lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[nearest[0]] if nearest else None


def fold_case(value: Any) -> Any:
    """Lower-case a string. Other values pass through, for validation to reject."""
    return value.lower() if isinstance(value, str) else value


def _parse_scientific_notation(value: Any) -> Any:
    """Turn `5e6`, which YAML 1.1 reads as text, into a number."""
    if isinstance(value, str):
        with suppress(InvalidOperation, ValueError):
            value = float(Decimal(value))
    # Pydantic would refuse a float past 64 bits, such as 2e31.
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _parse_duration(value: Any) -> Any:
    """Turn `1h30m` into seconds. A plain number is already in seconds."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if re.fullmatch(f"(?:{_TIME_PART})+", text):
        return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_TIME_PART, text))
    with suppress(ValueError):
        return float(text)
    raise ValueError(f"it should be a time such as 45m, 8h or 1h30m, not {value!r:.40}")


Duration = Annotated[float, BeforeValidator(_parse_duration), Field(gt=0, le=1e9)]
"""In seconds."""
Integer = Annotated[int, BeforeValidator(_parse_scientific_notation)]
_ClampToMaxCount = AfterValidator(lambda number: min(number, _MAX_COUNT))
Count = Annotated[Integer, Field(ge=0), _ClampToMaxCount]
PositiveCount = Annotated[Integer, Field(ge=1), _ClampToMaxCount]
Int32 = Annotated[Integer, Field(ge=-1, le=_INT32_MAX)]
"""A number that is sent to Unity, where -1 often stands for "no limit" or "choose for me"."""
Float32 = Annotated[float, Field(gt=-_FLOAT32_MAX, lt=_FLOAT32_MAX)]
Fraction = Annotated[float, Field(ge=0, le=1)]
AnyCase = BeforeValidator(fold_case)
"""Annotates a field whose choices match in any letter case."""
