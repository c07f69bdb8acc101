"""Loading `RunSettings` from a YAML file and command-line flags."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainer_service.config.behavior import BehaviorSettings
from trainer_service.config.named_plugins import find_local_plugins
from trainer_service.config.parsing.assignments import Assignment, apply_assignment
from trainer_service.config.parsing.deprecated_keys import migrate_deprecated_keys
from trainer_service.config.parsing.document import (
    Key,
    Source,
    origin_of,
    read_document,
    source_of,
)
from trainer_service.config.parsing.flat_format import convert_flat_format, is_flat_format
from trainer_service.config.parsing.merging import inherit_defaults, overlay
from trainer_service.config.parsing.validation import validate
from trainer_service.config.run import RunSettings
from trainer_service.core import plugins
from trainer_service.core.errors import CorralError

log = logging.getLogger(__name__)

_MAX_LISTED_BEHAVIORS = 1024
_OPPONENT_KEYS = ("self_play", "versus")

Flags = Mapping[str, Mapping[str, Any]]
"""Values from the command line, by section and key."""


class Configuration(NamedTuple):
    """Validated settings, and the raw data whose keys record where each setting was written."""

    settings: RunSettings
    data: dict[str, Any]

    def origin(self, *keys: str) -> str:
        """Return the file and line, or the flag, that set the setting at the path `keys`."""
        return origin_of(self.data, keys)


class Draft:
    """A configuration that is not yet validated. Each change overrides those before it.

    Attributes:
        data: The settings that someone has chosen, in today's format, and no defaults.
    """

    def __init__(self, file: Path | Mapping[str, Any] | None) -> None:
        """Read an ML-Agents file or its content. Without one, every behaviour gets the defaults."""
        self.data: dict[str, Any]
        if file is None:
            self.data = {"default_settings": {}}
        elif isinstance(file, Mapping):
            self.data = _with_key_paths(file, "config")
        else:
            self.data = read_document(file)

        # The conversion of a flat file merges the defaults into each behaviour.
        self._was_flat = is_flat_format(self.data)
        _check_behavior_count(self.data if self._was_flat else self.data.get("behaviors"), file)
        if self._was_flat:
            log.info(
                "%s is in the flat format of ML-Agents 0.16 and older. "
                "`corral check` prints it converted.",
                file,
            )
            self.data = convert_flat_format(self.data)
        migrate_deprecated_keys(self.data)

    def assign(self, assignments: Sequence[Assignment]) -> None:
        """Apply the values of `--set`."""
        for assignment in assignments:
            apply_assignment(self.data, assignment, inherits=not self._was_flat)

    def override(self, flags: Flags) -> None:
        """Apply the values of flags."""
        for section, values in flags.items():
            marked = {
                Key(key, origin_of(values, [key]) or key, Source.FLAG): value
                for key, value in values.items()
            }
            self.data = overlay(self.data, {section: marked})

    def validate(self, behavior_overrides: Mapping[str, Any] | None = None) -> Configuration:
        """Fill in the defaults and check the settings, with a warning for each ignored setting.

        Args:
            behavior_overrides: Settings to apply to every behaviour, after `default_settings`.

        Raises:
            CorralError: The settings are invalid. The message says where and why.
        """
        data = self.data
        _resolve_checkpoint_settings(data.get("checkpoint_settings"))
        _complete_cloning(data, (behavior_overrides or {}).get("behavioral_cloning"))
        # The defaults come first, so that a mistake in them is not reported for every behaviour.
        validate(RunSettings, {key: data[key] for key in data if key == "default_settings"})
        defaults = data.get("default_settings")
        behaviors = data.get("behaviors")
        if defaults is not None and isinstance(behaviors, dict) and not self._was_flat:
            for name in behaviors:
                behaviors[name] = inherit_defaults(defaults, behaviors[name])
        settings = validate(RunSettings, data)

        if behavior_overrides:
            data = overlay(data, _spread_over_behaviors(behavior_overrides, settings))
            settings = validate(RunSettings, data)
        return Configuration(settings, data)


def load_configuration(
    file: Path | Mapping[str, Any] | None,
    flags: Flags | None = None,
    *,
    assignments: Sequence[Assignment] = (),
    is_users_own: bool = False,
) -> Configuration:
    """Load settings for a command that starts no run: the file, then `--set`, then the flags.

    A run has more sources, which `corral/runtime/settings/overlay.py` puts in order.

    Args:
        is_users_own: Whether the user has written or named all of this, so that the modules that it
            names may be imported. Otherwise their settings are kept unread.

    Raises:
        CorralError: The settings are invalid. The message says where and why.
    """
    draft = Draft(file)
    draft.assign(assignments)
    draft.override(flags or {})
    if is_users_own:
        plugins.trust(find_local_plugins(draft.data))
    return draft.validate()


def _spread_over_behaviors(overrides: Mapping[str, Any], settings: RunSettings) -> dict[str, Any]:
    """Give flags to every behaviour. If only some have opponents, the others get no more."""
    has_contestants = any(each.has_opponents for each in settings.behavior_sections)
    for_bystanders = {key: overrides[key] for key in overrides if key not in _OPPONENT_KEYS}

    def flags_for(behavior: BehaviorSettings) -> dict[str, Any]:
        if has_contestants and not behavior.has_opponents:
            return for_bystanders
        if not (behavior.self_play and "self_play" in overrides):
            return dict(overrides)
        ((key, added),) = overrides["self_play"].items()  # `--opponent` adds to the file's.
        return {**overrides, "self_play": {key: [*map(str, behavior.self_play.opponents), added]}}

    document = {"behaviors": {name: flags_for(each) for name, each in settings.behaviors.items()}}
    if settings.default_settings is not None:
        document["default_settings"] = flags_for(settings.default_settings)
    return document


def _with_key_paths(value: Any, path: str) -> Any:
    """Copy a script's dict, with keys that cite their place in it."""
    if isinstance(value, Mapping):
        copied = {}
        for key, item in value.items():
            item_path = f"{path}[{key!r}]"
            copied[Key(str(key), item_path)] = _with_key_paths(item, item_path)
        return copied
    if isinstance(value, list):
        return [_with_key_paths(each, f"{path}[{index}]") for index, each in enumerate(value)]
    return value


def _check_behavior_count(behaviors: object, file: object) -> None:
    if isinstance(behaviors, dict) and len(behaviors) > _MAX_LISTED_BEHAVIORS:
        raise CorralError(
            f"{file} lists {len(behaviors):,} behaviors, and the limit is "
            f"{_MAX_LISTED_BEHAVIORS:,}. Put the settings that they share under `default_settings`."
        )


def _resolve_checkpoint_settings(section: object) -> None:
    """Resolve the keys that are obsolete, dangerous or in conflict, in place."""
    if not isinstance(section, dict):
        return
    from_flags = {key for key in section if source_of(section, [key]) is Source.FLAG}
    section.pop("train_model", None)
    if section.pop("load_model", None):
        section["resume"] = True
    if section.get("resume") and "initialize_from" in from_flags and "resume" not in from_flags:
        origin = origin_of(section, ["resume"])
        log.warning("%s: ignored, since --initialize-from is given.", origin)
        del section["resume"]
    if "force" not in from_flags:
        # ML-Agents writes this key into its configuration.yaml, but deletes no run because of it.
        origin = origin_of(section, ["force"])
        if section.pop("force", None):
            log.warning("%s: ignored. Only the flag --force replaces a run.", origin)


def _complete_cloning(data: dict[str, Any], from_flag: Mapping[str, Any] | None) -> None:
    """Give `--demo` to the file's cloning sections early, since they are invalid without a path."""
    behaviors = data.get("behaviors")
    listed = behaviors.values() if isinstance(behaviors, dict) else ()
    for section in (data.get("default_settings"), *listed):
        if from_flag and isinstance(section, dict) and section.get("behavioral_cloning"):
            section["behavioral_cloning"] = overlay(section["behavioral_cloning"], from_flag)
