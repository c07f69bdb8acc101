"""Validation of settings, with error messages that cite the user's line or flag.

ML-Agents trains with some invalid values, so working files may have them. Those values are
replaced, with a warning.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from functools import cache
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from trainer_service.config.algorithms import HYPERPARAMETERS
from trainer_service.config.base import SettingError, Settings, UnknownKey, nearest_name
from trainer_service.config.parsing.document import (
    KeyPath,
    Source,
    origin_of,
    source_of,
    unicode_space_hint,
    walk_path,
)
from trainer_service.config.rewards import RewardSignals
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError

log = logging.getLogger(__name__)

_Section = TypeVar("_Section", bound=Settings)
_MAX_PROBLEMS_SHOWN = 10
_BEHAVIOR_SECTIONS = ("default_settings", "behaviors")

_USE_DEFAULT = None
"""The substitute that removes a key, so that the key gets its default."""
_REFUSE = object()
"""Marks an invalid value that has no substitute."""

# With these out of range, ML-Agents acts as it does at the nearest limit, or learns worse.
_CLAMPED = {
    "batch_size",
    "buffer_size",
    "num_epoch",
    "beta",
    "epsilon",
    "lambd",
    "tau",
    "buffer_init_steps",
    "steps_per_update",
    "reward_signal_steps_per_update",
    "time_horizon",
    "gamma",
    "steps",
    "samples_per_update",
    "min_lesson_length",
    "play_against_latest_model_ratio",
    "st_dev",
    "seed",
    "width",
    "height",
    "quality_level",
    "target_frame_rate",
    "capture_frame_rate",
    "max_lifetime_restarts",
    "restarts_rate_limit_n",
}
# With these intervals below 1, ML-Agents acts at every step, which no user intends.
_DEFAULTED = {
    "save_steps",
    "swap_steps",
    "team_change",
    "summary_freq",
    "checkpoint_interval",
    "restarts_rate_limit_period_s",
}
_LARGEST_THRESHOLD = 3.4e38


def validate(section: type[_Section], data: dict[str, Any]) -> _Section:
    """Validate data as a section. Mistakes that ML-Agents tolerates are corrected in `data`.

    Raises:
        CorralError: The data has other mistakes.
    """
    try:
        return section.model_validate(data)
    except ValidationError as failure:
        errors = [error for error in failure.errors() if not _is_follow_on_error(error)]

    if fatal := [error for error in errors if _substitute(error, data) is _REFUSE]:
        lines = dict.fromkeys(_describe(error, data) for error in fatal)
        raise CorralError("\n".join(list(lines)[:_MAX_PROBLEMS_SHOWN]))
    for error in errors:
        value = _substitute(error, data)
        *_, (container, key) = walk_path(data, error["loc"])
        if value is _USE_DEFAULT:
            log.warning("%s It is ignored.", _describe(error, data))
            del container[key]
        else:
            log.warning("%s It is read as %s.", _describe(error, data), str(value).lower())
            container[key] = value
    return validate(section, data)


def suggest_key(key: str, valid: Collection[str]) -> str:
    """Return a sentence that suggests the nearest valid key, or else lists the valid keys."""
    if nearest := nearest_name(key, valid):
        return f"Did you mean {nearest!r}?"
    return f"The keys here are {', '.join(valid)}."


def _is_follow_on_error(error: ErrorDetails) -> bool:
    """Detect Pydantic's extra "too short" error for a list whose items are invalid."""
    return error["type"] == "too_short" and len(error["input"]) >= error["ctx"]["min_length"]


def _substitute(error: ErrorDetails, data: dict[str, Any]) -> Any:
    """Return the replacement for an invalid value, `_USE_DEFAULT` or `_REFUSE`.

    Only values from a file are replaced. A sweep over a misspelt `--set` key must not run.
    """
    if not error["loc"] or source_of(data, error["loc"]) is not Source.FILE:
        return _REFUSE
    key = error["loc"][-1]
    value = error["input"]
    if isinstance(value, UnknownKey):
        return _USE_DEFAULT if value.section.ignores_unknown_keys else _REFUSE
    limits = error.get("ctx", {})
    match error["type"]:
        case "int_from_float":
            return int(float(value))
        case "bool_parsing" | "bool_type":
            return bool(value)
        case "string_type" if key in ("name", "behavior", "run_id") and isinstance(value, bool):
            return str(value)
        case "finite_number" if key == "threshold" and not math.isnan(float(value)):
            return math.copysign(_LARGEST_THRESHOLD, float(value))
        case "greater_than_equal" | "greater_than" if key in _DEFAULTED:
            return _USE_DEFAULT
        case "greater_than_equal" if key in _CLAMPED or key == "num_layers":
            return limits["ge"]
        case "less_than_equal" if key in _CLAMPED and isinstance(limits["le"], float):
            return limits["le"]  # An integer's maximum is a hard limit of Unity or of memory.
    return _REFUSE


def _describe(error: ErrorDetails, data: dict[str, Any]) -> str:
    keys = [key for key in error["loc"] if key != "[key]"]
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, SettingError):
        keys += cause.keys
    origin = origin_of(data, keys)
    problem = _explain(error, keys)
    return f"{origin}: {problem}" if origin else problem


def _explain(error: ErrorDetails, keys: KeyPath) -> str:
    value = error["input"]
    match error["type"]:
        case "extra_forbidden":
            advice = unicode_space_hint(str(keys[-1])) or f" {_suggest_fix(keys, value.section)}"
            return f"unknown key {keys[-1]!r}.{advice}"
        case "missing":
            return f"{keys[-1]} is missing."
        case "value_error":
            message = str(error["ctx"]["error"])
            return message if message.endswith("?") else f"{message}."
        case "model_type" | "dict_type":
            return f"expected indented `key: value` lines here.{unicode_space_hint(str(value))}"
        case "path_type":
            return "expected a path here."
    ending = f", not {value!r:.100}." if isinstance(value, str | int | float) else "."
    return error["msg"] + ending


def _suggest_fix(keys: KeyPath, section: type[Settings]) -> str:
    """Name the section that a misplaced key belongs in, or else the most similar valid key."""
    key = str(keys[-1])
    sections = _sections_by_key()[key]
    trainer_types = [name for name, kind in HYPERPARAMETERS.items() if key in kind.model_fields]
    if trainer_types and section in HYPERPARAMETERS.values():
        return f"It belongs to trainer_type {' or '.join(trainer_types)}."
    children = [name for name in sections if name in section.model_fields]
    parents = [name for name in reversed(keys[:-1]) if name in sections]
    if nearby := parents + children:
        place = "a behavior" if nearby[0] in _BEHAVIOR_SECTIONS else repr(nearby[0])
        return f"It belongs directly under {place}."
    if key in RunSettings.model_fields:
        return "It belongs at the start of its line."
    if sections and not get_close_matches(key, section.model_fields, cutoff=0.9):
        return f"It belongs under {' or '.join(map(repr, sections))}."
    suggestion = suggest_key(key, section.model_fields)
    if section is RewardSignals and not nearest_name(key, section.model_fields):
        return f"{suggestion} Is its plugin installed?"
    return suggestion


@cache
def _sections_by_key() -> defaultdict[str, list[str]]:
    """Map each key to the names of the sections that have it."""
    sections: defaultdict[str, list[str]] = defaultdict(list)
    for key, name in dict.fromkeys(_walk_keys(RunSettings)):
        sections[key].append(name)
    return sections


def _walk_keys(section: type[Settings]) -> Iterator[tuple[str, str]]:
    for name, field in section.model_fields.items():
        kinds = [field.annotation, *get_args(field.annotation)]
        if name == "hyperparameters":
            kinds = list(HYPERPARAMETERS.values())
        for kind in kinds:
            if isinstance(kind, type(Settings)) and issubclass(kind, Settings):
                yield from ((key, name) for key in kind.model_fields)
                yield from _walk_keys(kind)
