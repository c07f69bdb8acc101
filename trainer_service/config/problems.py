"""Validation errors, reworded to point at a line of the user's file or at a flag."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from trainer_service.config.document import Document, KeyPath
from trainer_service.config.run import RunSettings

Flags = Mapping[str, Mapping[str, Any]]
"""Values from the command line, by section and key."""

_FLAG_NAMES = {"env_path": "env", "device": "torch_device"}


def describe(error: ErrorDetails, document: Document, flags: Flags) -> str:
    """Say where a validation error is and what is wrong there.

    Args:
        error: One of pydantic's findings about `RunSettings`.
        document: The file that was read.
        flags: What the command line laid over it.
    """
    keys = [key for key in error["loc"] if key != "[key]"]
    return f"{_locate(keys, document, flags)}{_explain(error, keys)}"


def _locate(keys: KeyPath, document: Document, flags: Flags) -> str:
    if len(keys) >= 2 and keys[1] in flags.get(str(keys[0]), {}):
        return f"--{_FLAG_NAMES.get(str(keys[1]), str(keys[1])).replace('_', '-')}: "
    depth, line = document.find(keys)
    if depth == 0:
        return ""
    # Only the keys that the user wrote: a bare number is a one-lesson curriculum inside.
    return f"{document.path}:{line}: {'.'.join(map(str, keys[:depth]))}: "


def _explain(error: ErrorDetails, keys: KeyPath) -> str:
    match error["type"]:
        case "extra_forbidden":
            return f"unknown key {keys[-1]!r}. {_suggest(keys)}"
        case "missing":
            return f"{keys[-1]} is missing."
        case "value_error":
            return f"{error['ctx']['error']}."
        case "model_type" | "dict_type":
            return "expected indented `key: value` lines here."
    found = error["input"]
    return error["msg"] + (f", not {found!r}." if isinstance(found, str | int | float) else ".")


def _suggest(keys: KeyPath) -> str:
    valid = list(_section_at(keys[:-1]).model_fields)
    if nearest := get_close_matches(str(keys[-1]), valid, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"The keys here are {', '.join(valid)}."


def _section_at(keys: KeyPath) -> type[BaseModel]:
    """Find the settings class at a path."""
    section: type[BaseModel] = RunSettings
    names_an_entry = False
    for key in keys:
        if names_an_entry:
            names_an_entry = False
            continue
        annotation = section.model_fields[str(key)].annotation
        names_an_entry = getattr(annotation, "__origin__", None) in (dict, tuple)
        section = next(
            candidate
            for candidate in (*get_args(annotation), annotation)
            if isinstance(candidate, type) and issubclass(candidate, BaseModel)
        )
    return section
