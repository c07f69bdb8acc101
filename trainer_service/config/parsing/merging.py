"""Merging and comparing settings as nested dicts.

Flags are merged over the file, and each behaviour over `default_settings`. `list_changes` describes
how two versions of a section differ.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from trainer_service.config.algorithms import HYPERPARAMETERS, hyperparameters_type
from trainer_service.config.base import fold_case
from trainer_service.config.behavior import AUTO_KEYS, ENCODER_KEY
from trainer_service.config.parsing.document import Source, source_of

_OFF_WHEN_EMPTY = ("memory", "self_play", "behavioral_cloning")


def overlay(base: Any, top: Any) -> Any:
    """Deep-merge two mappings into new dicts. The values of `top` win, as do its keys' origins."""
    if top is None and isinstance(base, dict):
        top = {}  # A section whose lines are all commented out.
    if not isinstance(top, dict):
        return top
    base = base if isinstance(base, dict) else {}
    merged = {key: overlay(None, value) for key, value in base.items() if key not in top}
    for key, value in top.items():
        is_off = value is None and key in _OFF_WHEN_EMPTY
        merged[key] = None if is_off else overlay(base.get(key), value)
    return merged


def inherit_defaults(defaults: dict[str, Any], behavior: Any) -> Any:
    """Merge a behaviour's section over `default_settings`, which must already be valid."""
    defaults = overlay(None, defaults)
    if isinstance(behavior, dict) and behavior.get("auto") is True and not defaults.get("auto"):
        remove_auto_keys(defaults)
    if not defaults.get("reward_signals"):
        # As in ML-Agents, where a behaviour's signals are then added to `extrinsic`.
        defaults["reward_signals"] = {"extrinsic": {}}
    trainer = behavior.get("trainer_type") if isinstance(behavior, dict) else None
    with suppress(ValueError):  # It names no algorithm, which validation reports.
        section = HYPERPARAMETERS.get(str(trainer).lower()) or hyperparameters_type(str(trainer))
        shared = defaults.get("hyperparameters") or {}
        defaults["hyperparameters"] = {
            key: value for key, value in shared.items() if key in section.model_fields
        }
    return overlay(defaults, behavior)


def remove_auto_keys(behavior: dict[str, Any], defaults: Any = None) -> list[str]:
    """Remove the file's values for the keys that `auto` chooses, and return the dotted keys.

    An encoder stays if it is a choice: if the behaviour or its `defaults` name any but `simple`,
    which nearly every file has copied from ML-Agents' examples.
    """
    kept = {ENCODER_KEY} if _names_an_encoder(behavior) or _names_an_encoder(defaults) else set()
    removed = []
    for name, keys in AUTO_KEYS.items():
        section = behavior.get(name) if name else behavior
        if not isinstance(section, dict) or section.get("teacher"):
            continue
        for key in (keys - kept) & section.keys():
            if source_of(section, [key]) is Source.FILE:
                del section[key]
                removed.append(f"{name}.{key}" if name else key)
    return removed


def _names_an_encoder(behavior: Any) -> bool:
    network = behavior.get("network_settings") if isinstance(behavior, dict) else None
    return isinstance(network, dict) and fold_case(network.get(ENCODER_KEY, "simple")) != "simple"


def list_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    """Yield a phrase for each changed setting, such as `hyperparameters.beta from 0 to 1`."""
    for key in {**before, **after}:
        old = before.get(key)
        new = after.get(key)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            yield from (f"{key}.{change}" for change in list_changes(old, new))
        elif old == new or (key not in before and new in ({}, [])):
            continue
        elif isinstance(old, Mapping | list) or isinstance(new, Mapping | list):
            yield f"{key} {_describe_section_change(old, new)}"
        elif key in before:  # Or else it is a setting that an earlier release did not have.
            yield f"{key} from {_to_json(old)} to {_to_json(new)}"


def _describe_section_change(old: object, new: object) -> str:
    if old is None:
        return "added"
    if new is None:
        return "removed"
    return "edited"


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
