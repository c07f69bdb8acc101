"""The flags `--auto` and `--no-auto`, applied to a document."""

from collections.abc import Iterator
from typing import Any

from trainer_service.config.behavior import AUTO_KEYS
from trainer_service.config.parsing.assignments import FLAG
from trainer_service.config.parsing.document import origin_of


def apply_auto_flag(data: dict[str, Any], *, is_on: bool, is_implied: bool) -> list[str]:
    """Set `auto` for every behaviour, in place, and return the dotted keys that are set aside.

    A behaviour for which the file itself says `auto: true` keeps its keys. One that says
    `auto: false` yields to the flag, but not if the flag is only implied.
    """
    defaults = data.get("default_settings")
    set_aside = set()
    inherited = defaults.get("auto") if isinstance(defaults, dict) else None
    for section in _behavior_sections(data):
        if (written := section.get("auto", inherited)) is False and is_implied:
            continue
        if is_on and written is not True:
            set_aside.update(remove_auto_keys(section))
        section["auto"] = is_on
    return sorted(set_aside)


def remove_auto_keys(behavior: dict[str, Any]) -> list[str]:
    """Remove the keys that `auto` chooses, except those from `--set`, and return their paths."""
    removed = []
    for name, keys in AUTO_KEYS.items():
        if isinstance(section := behavior.get(name) if name else behavior, dict):
            for key in keys & section.keys():
                if not origin_of(section, [key]).startswith(f"{FLAG} "):
                    del section[key]
                    removed.append(f"{name}.{key}".lstrip("."))
    return removed


def _behavior_sections(data: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Skip malformed sections, which validation reports."""
    if isinstance(defaults := data.get("default_settings"), dict):
        yield defaults
    if isinstance(behaviors := data.get("behaviors"), dict):
        behaviors.update({name: {} for name, each in behaviors.items() if each is None})
        yield from (each for each in behaviors.values() if isinstance(each, dict))
