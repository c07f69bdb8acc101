"""What all settings have in common."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

_INT32_MAX, _FLOAT32_MAX = 2**31 - 1, 3.4e38
_NEVER = 2**53  # No run counts this far, and NumPy and JSON both still hold it.


class Settings(BaseModel):
    """A section of the configuration: frozen, and strict about its keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )
    is_lenient: ClassVar[bool] = False
    """ML-Agents ignores unknown keys in some sections, so files that work there may have some."""

    @model_validator(mode="before")
    @classmethod
    def _sort_out_keys(cls, data: Any) -> Any:
        """Let a key with nothing after it mean its default, as when its lines are commented out."""
        if not isinstance(data, dict):
            return {} if data is None else data
        known = {k: v for k, v in data.items() if k in cls.model_fields and v is not None}
        return known | {key: UnknownKey(cls) for key in data if key not in cls.model_fields}


@dataclass(frozen=True)
class UnknownKey:
    """Stands in for an unknown key's value, so that the error knows which section refused it."""

    section: type[Settings]


class SettingError(ValueError):
    """A mistake that only a whole section can see, in a setting somewhere below it."""

    def __init__(self, message: str, *keys: str | int) -> None:
        """Remember where to point.

        Args:
            message: What is wrong.
            *keys: The way to the setting from the section.
        """
        super().__init__(message)
        self.keys = keys


def nearest_name(name: str, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Find what the user may have meant, if anything is close.

    Args:
        name: An unknown one.
        valid: Those that may stand in its place.
        cutoff: How alike they must be, from 0 to 1.
    """
    by_lower = {each.lower(): each for each in valid}
    nearest = get_close_matches(name.strip().lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[nearest[0]] if nearest else None


def fold_case(value: Any) -> Any:
    """Put the name of a choice into lower case.

    Args:
        value: What is not text is left for validation to refuse.
    """
    return value.lower() if isinstance(value, str) else value


def _read_exponent(value: Any) -> Any:
    """Turn `5e6`, which YAML 1.1 reads as text, into a number."""
    with suppress(InvalidOperation, ValueError):
        value = float(Decimal(value)) if isinstance(value, str) else value
    # Pydantic would refuse a float past 64 bits, such as 2e31.
    return int(value) if isinstance(value, float) and value.is_integer() else value


Whole = Annotated[int, BeforeValidator(_read_exponent)]
_AtMostNever = AfterValidator(lambda number: min(number, _NEVER))
Count = Annotated[Whole, Field(ge=0), _AtMostNever]
Positive = Annotated[Whole, Field(ge=1), _AtMostNever]
Int32 = Annotated[Whole, Field(ge=-1, le=_INT32_MAX)]
"""A number that is sent to Unity, where -1 often stands for "no limit" or "choose for me"."""
Float32 = Annotated[float, Field(gt=-_FLOAT32_MAX, lt=_FLOAT32_MAX)]
Fraction = Annotated[float, Field(ge=0, le=1)]
AnyCase = BeforeValidator(fold_case)
"""Annotates a choice."""
