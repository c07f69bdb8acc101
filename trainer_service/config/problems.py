"""Validation errors, reworded to point at a line of the user's file or at a flag."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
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
    key, fields = str(keys[-1]), _section_at(keys[:-1]).model_fields
    for name, field in fields.items():
        if (subsection := _section_in(field)) and key in subsection.model_fields:
            return f"It belongs under {name!r}."
    if nearest := get_close_matches(key, fields, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"The keys here are {', '.join(fields)}."


def _section_at(keys: KeyPath) -> type[BaseModel]:
    section: type[BaseModel] = RunSettings
    remaining = iter(keys)
    for key in remaining:
        field = section.model_fields[str(key)]
        if get_origin(field.annotation) in (dict, tuple):
            next(remaining)  # The name or the index of one entry.
        section = _section_in(field) or section
    return section


def _section_in(field: FieldInfo) -> type[BaseModel] | None:
    """Find the settings class of a field, or of its entries."""
    for candidate in (*get_args(field.annotation), field.annotation):
        if isinstance(candidate, type(BaseModel)):
            return candidate
    return None
