"""Checking data against a section, with mistakes worded to point at the user's line or flag."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from functools import cache
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from trainer_service.config.algorithms import HYPERPARAMETERS
from trainer_service.config.base import SettingError, Settings, UnknownKey, nearest_name
from trainer_service.config.parsing import substitutions
from trainer_service.config.parsing.document import KeyPath, follow, odd_space_hint, origin_of
from trainer_service.config.rewards import RewardSignals
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError

log = logging.getLogger(__name__)

_Section = TypeVar("_Section", bound=Settings)
_MAX_PROBLEMS_SHOWN = 10
_BEHAVIOR_SECTIONS = ("default_settings", "behaviors")


def validate(section: type[_Section], data: dict[str, Any]) -> _Section:
    """Check data, mending in it, with a warning, the mistakes that ML-Agents lets pass.

    Args:
        section: What the data should be.
        data: With keys that know their origin.

    Raises:
        CorralError: It has other mistakes.
    """
    try:
        return section.model_validate(data)
    except ValidationError as failure:
        errors = [error for error in failure.errors() if not _is_echo(error)]

    if fatal := [error for error in errors if _substitute(error, data) is substitutions.REFUSE]:
        lines = dict.fromkeys(_describe(error, data) for error in fatal)
        raise CorralError("\n".join(list(lines)[:_MAX_PROBLEMS_SHOWN]))
    for error in errors:
        value = _substitute(error, data)
        *_, (holder, key) = follow(data, error["loc"])
        if value is substitutions.USE_DEFAULT:
            log.warning("%s It is ignored.", _describe(error, data))
            del holder[key]
        else:
            log.warning("%s It is read as %s.", _describe(error, data), str(value).lower())
            holder[key] = value
    return validate(section, data)


def nearest_key(key: str, valid: Collection[str]) -> str:
    """Suggest what the user may have meant.

    Args:
        key: An unknown one.
        valid: Those that may stand in its place.
    """
    if nearest := nearest_name(key, valid):
        return f"Did you mean {nearest!r}?"
    return f"The keys here are {', '.join(valid)}."


def _is_echo(error: ErrorDetails) -> bool:
    """Pydantic also calls a list too short when its items have mistakes of their own."""
    return error["type"] == "too_short" and len(error["input"]) >= error["ctx"]["min_length"]


def _substitute(error: ErrorDetails, data: dict[str, Any]) -> Any:
    """Only a file can be one that ML-Agents took. A sweep over a misspelt key must not run."""
    if not error["loc"] or origin_of(data, error["loc"]).startswith("--"):
        return substitutions.REFUSE
    if isinstance(stray := error["input"], UnknownKey):
        return substitutions.USE_DEFAULT if stray.section.is_lenient else substitutions.REFUSE
    return substitutions.substitute(error)


def _describe(error: ErrorDetails, data: dict[str, Any]) -> str:
    keys = [key for key in error["loc"] if key != "[key]"]
    if isinstance(cause := error.get("ctx", {}).get("error"), SettingError):
        keys += cause.keys
    return ": ".join(filter(None, (origin_of(data, keys), _explain(error, keys))))


def _explain(error: ErrorDetails, keys: KeyPath) -> str:
    found = error["input"]
    match error["type"]:
        case "extra_forbidden":
            advice = odd_space_hint(str(keys[-1])) or f" {_suggest(keys, found.section)}"
            return f"unknown key {keys[-1]!r}.{advice}"
        case "missing":
            return f"{keys[-1]} is missing."
        case "value_error":
            message = str(error["ctx"]["error"])
            return message if message.endswith("?") else f"{message}."
        case "model_type" | "dict_type":
            return f"expected indented `key: value` lines here.{odd_space_hint(str(found))}"
        case "path_type":
            return "expected a path here."
    return error["msg"] + (
        f", not {found!r:.100}." if isinstance(found, str | int | float) else "."
    )


def _suggest(keys: KeyPath, section: type[Settings]) -> str:
    """Say where a misplaced key belongs, or else which key is spelled most like it."""
    key, homes = str(keys[-1]), _homes()[str(keys[-1])]
    owners = [name for name, own in HYPERPARAMETERS.items() if key in own.model_fields]
    if owners and section in HYPERPARAMETERS.values():
        return f"It belongs to trainer_type {' or '.join(owners)}."
    children = [home for home in homes if home in section.model_fields]
    parents = [home for home in reversed(keys[:-1]) if home in homes]
    for home in (*parents, *children):
        is_behavior = home in _BEHAVIOR_SECTIONS
        return f"It belongs directly under {'a behavior' if is_behavior else repr(home)}."
    if key in RunSettings.model_fields:
        return "It belongs at the start of its line."
    if homes and not get_close_matches(key, section.model_fields, cutoff=0.9):
        return f"It belongs under {' or '.join(map(repr, homes))}."
    may_be_plugin = section is RewardSignals and not nearest_name(key, section.model_fields)
    return nearest_key(key, section.model_fields) + " Is its plugin installed?" * may_be_plugin


@cache
def _homes() -> defaultdict[str, list[str]]:
    """Name, for every key, the sections that have it."""
    homes = defaultdict[str, list[str]](list)
    for key, home in dict.fromkeys(_keys_and_homes(RunSettings)):
        homes[key].append(home)
    return homes


def _keys_and_homes(section: type[Settings]) -> Iterator[tuple[str, str]]:
    for name, field in section.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        for kind in HYPERPARAMETERS.values() if name == "hyperparameters" else kinds:
            if isinstance(kind, type(Settings)) and issubclass(kind, Settings):
                yield from ((key, name) for key in kind.model_fields)
                yield from _keys_and_homes(kind)
