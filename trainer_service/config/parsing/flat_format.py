"""Conversion of the flat format of ML-Agents 0.16 and older.

A flat file has a `default` block, and an unnested block for each behaviour.
"""

import logging
from typing import Annotated, Any

from pydantic import Field

from trainer_service.config.algorithms import HYPERPARAMETERS
from trainer_service.config.base import AnyCase, Settings
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.config.network import MemorySettings, NetworkSettings
from trainer_service.config.parsing.document import Key
from trainer_service.config.parsing.merging import overlay
from trainer_service.config.parsing.validation import suggest_key, validate
from trainer_service.core.errors import CorralError

log = logging.getLogger(__name__)

_CURIOSITY = ("reward_signals", "curiosity")
_ALL_HYPERPARAMETERS = [key for section in HYPERPARAMETERS.values() for key in section.model_fields]
_NESTED_PATHS: dict[str, tuple[str, ...]] = {
    **{key: (key,) for key in BehaviorSettings.model_fields},
    **{key: ("hyperparameters", key) for key in _ALL_HYPERPARAMETERS},
    **{key: ("network_settings", key) for key in NetworkSettings.model_fields},
    **{key: ("network_settings", "memory", key) for key in MemorySettings.model_fields},
    "trainer": ("trainer_type",),
    "pretraining": ("behavioral_cloning",),
    "gamma": ("reward_signals", "extrinsic", "gamma"),
    "curiosity_strength": (*_CURIOSITY, "strength"),
    "curiosity_enc_size": (*_CURIOSITY, "encoding_size"),
}


class _Switches(Settings):
    """The keys that decide which of a block's other keys apply."""

    use_recurrent: bool = False
    use_curiosity: bool = False
    trainer: Annotated[str, AnyCase] = Field(default="ppo", pattern="^(ppo|sac)$")


def is_flat_format(data: dict[str, Any]) -> bool:
    has_trainer = any(isinstance(block, dict) and "trainer" in block for block in data.values())
    return "behaviors" not in data and ("default" in data or has_trainer)


def convert_flat_format(data: dict[str, Any]) -> dict[str, Any]:
    """Convert a document to the nested format, with the defaults merged into each behaviour.

    Raises:
        CorralError: A block is not a mapping, or names a trainer that no longer exists.
    """
    blocks = {name: _known_keys(name, block) for name, block in data.items()}
    default = blocks.pop("default", None)
    behaviors = {}
    for name, block in blocks.items():
        # Only the top level is merged: a block's `reward_signals` replace the default's.
        inherited = {key: value for key, value in (default or {}).items() if key not in block}
        behaviors[name] = _convert_block(inherited | block)
    default_settings = _convert_block(default) if default else default
    return {"default_settings": default_settings, "behaviors": behaviors}


def _known_keys(name: Any, block: Any) -> dict[Key, Any]:
    if not isinstance(block, dict | None):
        raise CorralError(f"{name.origin}: expected indented `key: value` lines here.")
    valid = [*_NESTED_PATHS, *_Switches.model_fields]
    known = {}
    for key, value in (block or {}).items():
        if key in valid:
            known[key] = value
        else:
            suggestion = suggest_key(key, valid)
            log.warning("%s: unknown key %r. %s It is ignored.", key.origin, key, suggestion)
    return known


def _convert_block(block: dict[Key, Any]) -> dict[str, Any]:
    written_switches: dict[str, Any] = {
        key: block[key] for key in block if key in _Switches.model_fields
    }
    switches = validate(_Switches, written_switches)
    unused = set(_ALL_HYPERPARAMETERS) - HYPERPARAMETERS[switches.trainer].model_fields.keys()
    converted: dict[str, Any] = {}
    if switches.use_recurrent:
        converted["network_settings"] = {"memory": {}}
    else:
        unused |= MemorySettings.model_fields.keys()
    if switches.use_curiosity:
        converted["reward_signals"] = {"extrinsic": {}, "curiosity": {}}
    else:
        unused |= {"curiosity_strength", "curiosity_enc_size"}

    for key, value in block.items():
        if key in _NESTED_PATHS and key not in unused:
            *sections, name = _NESTED_PATHS[key]
            nested = {Key(name, key.origin): value}
            for section in reversed(sections):
                nested = {Key(section, key.origin): nested}
            converted = overlay(converted, nested)
    return converted
