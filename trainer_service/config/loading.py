"""Loading `RunSettings` from a YAML file and command-line flags."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainer_service.config.named_plugins import find_local_plugins
from trainer_service.config.parsing.assignments import Assignment, apply_assignment
from trainer_service.config.parsing.auto_flag import apply_auto_flag
from trainer_service.config.parsing.deprecated_keys import migrate_deprecated_keys
from trainer_service.config.parsing.document import Key, origin_of, read_document
from trainer_service.config.parsing.flat_format import convert_flat_format, is_flat_format
from trainer_service.config.parsing.merging import inherit_defaults, overlay
from trainer_service.config.parsing.validation import validate
from trainer_service.config.run import RunSettings
from trainer_service.core import plugins
from trainer_service.core.errors import CorralError

log = logging.getLogger(__name__)

_MAX_LISTED_BEHAVIORS = 1024

Flags = Mapping[str, Mapping[str, Any]]
"""Values from the command line, by section and key."""


class Configuration(NamedTuple):
    """Validated settings, and the raw data whose keys record where each setting was written."""

    settings: RunSettings
    data: dict[str, Any]
    set_aside: Sequence[str]  # the file's keys that `--auto` has taken over

    def origin(self, *keys: str) -> str:
        """Return the file and line, or the flag, that set the setting at the path `keys`."""
        return origin_of(self.data, keys)


def load_configuration(
    path: Path | Mapping[str, Any] | None,
    flags: Flags | None = None,
    *,
    assignments: Sequence[Assignment] = (),
    behavior_overrides: Mapping[str, Any] | None = None,
    auto: bool | None = None,
    implies_auto: bool = False,
    is_users_own: bool = False,
) -> Configuration:
    """Read and validate a run's settings, logging a warning for each ignored setting.

    Args:
        path: An ML-Agents file, or its content. Without one, every behaviour gets the defaults.
        flags: Values that override the file's, by section and key.
        assignments: The values of `--set`, which override the file but not the flags.
        behavior_overrides: Settings to apply to every behaviour.
        auto: True for `--auto`, and False for `--no-auto`.
        implies_auto: Whether the run, which may be a resumed one, needs no `--auto`.
        is_users_own: Whether the user has written or named all of this, so that the modules that it
            names may be imported. Otherwise their settings are kept unread.

    Raises:
        CorralError: The settings are invalid. The message says where and why.
    """
    if isinstance(path, Mapping):
        data = _with_key_paths(path, "config")
    else:
        data = {"default_settings": {}} if path is None else read_document(path)
    was_flat = is_flat_format(data)
    listed = data if was_flat else data.get("behaviors")
    if isinstance(listed, dict) and len(listed) > _MAX_LISTED_BEHAVIORS:
        raise CorralError(
            f"{path} lists {len(listed):,} behaviors, and the limit is {_MAX_LISTED_BEHAVIORS:,}. "
            "Put the settings that they share under `default_settings`."
        )
    if was_flat:
        log.info(
            "%s is in the flat format of ML-Agents 0.16 and older. "
            "`corral check` prints it converted.",
            path,
        )
        data = convert_flat_format(data)
    migrate_deprecated_keys(data)
    for assignment in assignments:
        apply_assignment(data, assignment, inherits=not was_flat)
    data = overlay(data, flags)
    _resolve_checkpoint_options(data, flags or {})
    if is_users_own:
        plugins.trust(find_local_plugins(data))

    set_aside = []
    if auto is not None or implies_auto:
        set_aside = apply_auto_flag(data, is_on=auto is not False, is_implied=auto is None)

    # Validate the defaults first, so that a mistake in them is not reported for every behaviour.
    _validate_section(data, "default_settings")
    defaults = data.get("default_settings")
    behaviors = data.get("behaviors")
    if defaults is not None and isinstance(behaviors, dict) and not was_flat:
        behaviors.update({name: inherit_defaults(defaults, b) for name, b in behaviors.items()})
    settings = validate(RunSettings, data)

    if behavior_overrides:
        data = overlay(data, {"behaviors": dict.fromkeys(settings.behaviors, behavior_overrides)})
        if defaults is not None:
            data = overlay(data, {"default_settings": behavior_overrides})
        settings = validate(RunSettings, data)
    return Configuration(settings, data, set_aside)


def _with_key_paths(value: Any, path: str) -> Any:
    """Copy a script's dict, with keys that cite their place in it."""
    if isinstance(value, Mapping):
        paths = {key: f"{path}[{key!r}]" for key in value}
        return {Key(str(key), at): _with_key_paths(value[key], at) for key, at in paths.items()}
    if isinstance(value, list):
        return [_with_key_paths(each, f"{path}[{index}]") for index, each in enumerate(value)]
    return value


def _validate_section(data: dict[str, Any], name: str) -> RunSettings:
    return validate(RunSettings, {key: data[key] for key in data if key == name})


def _resolve_checkpoint_options(data: dict[str, Any], flags: Flags) -> None:
    """Resolve the options that are obsolete, dangerous or in conflict, in place."""
    if not isinstance(options := data.get("checkpoint_settings"), dict):
        return
    from_flags = flags.get("checkpoint_settings", {})
    options.pop("train_model", None)
    if options.pop("load_model", None):
        options["resume"] = True
    if options.get("resume") and "initialize_from" in from_flags and "resume" not in from_flags:
        log.warning(
            "%s: ignored, since --initialize-from is given.", origin_of(options, ["resume"])
        )
        del options["resume"]
    if "force" not in from_flags:
        # ML-Agents writes this key into its configuration.yaml, but deletes no run because of it.
        origin = origin_of(options, ["force"])
        if options.pop("force", None):
            log.warning("%s: ignored. Only the flag --force replaces a run.", origin)
