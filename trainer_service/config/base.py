"""What all settings have in common."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

_INT32_MAX, _FLOAT32_MAX = 2**31 - 1, 3.4e38
_MAX_NAME_BYTES, _MAX_PATH_BYTES = 255, 4095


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
        return known | {key: Stray(cls) for key in data if key not in cls.model_fields}


@dataclass(frozen=True)
class Stray:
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


def nearest_name(name: str, valid: Iterable[str]) -> str | None:
    """Find what the user may have meant, if anything is close.

    Args:
        name: An unknown one.
        valid: Those that may stand in its place.
    """
    by_lower = {each.lower(): each for each in valid}
    nearest = get_close_matches(name.strip().lower(), by_lower, n=1)
    return by_lower[nearest[0]] if nearest else None


def _read_exponent(value: Any) -> Any:
    """Turn `5e6`, which YAML 1.1 reads as text, into a number."""
    try:
        return float(Decimal(value)) if isinstance(value, str) else value
    except (InvalidOperation, ValueError):
        return value


def _check_file_name(text: str) -> str:
    """Refuse what makes even looking for a file raise an error."""
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise ValueError("a path cannot hold `\\0`. Write one with backslashes in single quotes")
    longest = max((len(os.fsencode(part)) for part in Path(text).parts), default=0)
    if longest > _MAX_NAME_BYTES or len(encoded) > _MAX_PATH_BYTES:
        raise ValueError(
            f"too long: a name may have {_MAX_NAME_BYTES} bytes, and a path {_MAX_PATH_BYTES}"
        )
    return text


def _expand_home(path: Path) -> Path:
    _check_file_name(str(path))
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError(
            f"{path.parts[0]} is nobody's home folder. Start with `~/`, or give the full path"
        ) from None


PathText = Annotated[str, AfterValidator(_check_file_name)]
"""Text that is, or becomes part of, a path."""
UserPath = Annotated[Path, AfterValidator(_expand_home)]
Whole = Annotated[int, BeforeValidator(_read_exponent)]
Count = Annotated[Whole, Field(ge=0)]
Positive = Annotated[Whole, Field(ge=1)]
Int32 = Annotated[Whole, Field(ge=-1, le=_INT32_MAX)]
"""A number that is sent to Unity, where -1 often stands for "no limit" or "choose for me"."""
Float32 = Annotated[float, Field(gt=-_FLOAT32_MAX, lt=_FLOAT32_MAX)]
Fraction = Annotated[float, Field(ge=0, le=1)]
