"""The flag `--set KEY=VALUE`, which overrides one setting of the configuration file."""

from typing import Any

import yaml

from trainer_service.config.base import nearest_name
from trainer_service.config.parsing.document import MAX_DIGITS, Key, Source, source_of
from trainer_service.core.errors import CorralError

Assignment = str | tuple[str, Any]
"""`KEY=VALUE` as a user typed it, or a dotted key with a value that needs no parsing."""


def key_of(assignment: Assignment) -> str:
    return assignment.partition("=")[0] if isinstance(assignment, str) else assignment[0]


def read_assignment(assignment: Assignment) -> tuple[str, Any]:
    """Return the key and the value, or raise `CorralError` if the assignment is malformed."""
    key = key_of(assignment)
    if key == assignment or "" in key.split("."):
        raise CorralError("--set takes KEY=VALUE, such as behaviors.Ball.max_steps=1e6.")
    if isinstance(assignment, str):
        return key, parse_value(assignment.partition("=")[2], f"--set {key}")
    return assignment


def parse_value(text: str, origin: str) -> Any:
    """Read a value that a user typed as YAML, or raise `CorralError` that names `origin`."""
    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError):
        raise CorralError(
            f"{origin}: {text!r:.200} is not valid YAML. Put text in quotes."
        ) from None


def apply_assignment(
    data: dict[str, Any], assignment: Assignment, *, inherits: bool = True
) -> None:
    """Apply one assignment to a document, in place.

    Args:
        data: From `read_document`.
        assignment: Its key is made of keys and list indices, joined by dots.
        inherits: Whether the document's behaviours are merged over `default_settings`.

    Raises:
        CorralError: The assignment is malformed, or its path cannot be followed.
    """
    path, value = read_assignment(assignment)
    origin = f"--set {path}"
    parts = path.split(".")
    try:
        value = _with_origin(value, origin)
    except RecursionError:
        raise CorralError(
            f"{origin}: a value that contains itself is not valid YAML here."
        ) from None
    if parts[0] == "behaviors" and len(parts) > 2 and "default_settings" not in data:
        _check_behavior(data.get("behaviors"), parts[1:], origin)

    if parts[0] == "default_settings" and inherits:
        _let_behaviors_inherit(data, parts[1:], value)

    parent: Any = data
    while True:
        key, parts = _next_key(parent, parts, origin)
        if not parts:
            break
        is_section = (isinstance(parent, list) or key in parent) and parent[key] is not None
        if not is_section:
            parent[key] = _implied_section(key, data, origin)
        parent = parent[key]
    if isinstance(parent, dict):
        parent.pop(key, None)  # Otherwise the dict keeps the old key, with the old origin.
    parent[key] = value


def has_key(section: Any, path: str) -> bool:
    """Whether a document, or a section of one, writes the setting with this dotted path."""
    parts = path.split(".")
    while parts:
        try:
            key, parts = _next_key(section, parts, origin="")
            section = section[key]
        except (CorralError, KeyError):
            return False
    return True


def _let_behaviors_inherit(data: dict[str, Any], parts: list[str], value: Any) -> None:
    """A default from the command line outranks what the file says of a behaviour."""
    behaviors = data.get("behaviors")
    if not isinstance(behaviors, dict):
        return
    for behavior in behaviors.values():
        signals = behavior.get("reward_signals") if isinstance(behavior, dict) else None
        if data.get("default_settings") is None and signals and isinstance(signals, dict):
            signals.setdefault("extrinsic", False)  # The new section would switch it on.
        _remove_written(behavior, parts, value)


def _remove_written(section: Any, parts: list[str], value: Any) -> None:
    """Remove what the file writes for the settings that `value` has at the path `parts`."""
    if not isinstance(section, dict):
        return
    if not parts:
        if isinstance(value, dict):
            for key, item in value.items():
                _remove_written(section, [key], item)
        return
    key, *rest = parts
    if (rest or isinstance(value, dict)) and isinstance(section.get(key), dict):
        _remove_written(section[key], rest, value)
    elif key in section and source_of(section, [key]) is Source.FILE:
        del section[key]


def _implied_section(key: object, data: dict[str, Any], origin: str) -> dict[str, Any]:
    """A file that lists no reward signal has the extrinsic one, which adding another must keep."""
    defaults = data.get("default_settings")
    is_inherited = isinstance(defaults, dict) and defaults.get("reward_signals")
    if key == "reward_signals" and not is_inherited:
        return {Key("extrinsic", origin, Source.SET): {}}
    return {}


def _next_key(parent: Any, parts: list[str], origin: str) -> tuple[Any, list[str]]:
    if isinstance(parent, list):
        if not (parts[0].isdecimal() and int(parts[0]) < len(parent)):
            raise CorralError(f"{origin}: {parts[0]!r} must be a number below {len(parent)}.")
        return int(parts[0]), parts[1:]
    if not isinstance(parent, dict):
        raise CorralError(f"{origin}: there is a value where {parts[0]!r} would be, not a section.")
    # A behaviour or a parameter may have dots in its name.
    length = len(parts)
    while length > 1 and ".".join(parts[:length]) not in parent:
        length -= 1
    return Key(".".join(parts[:length]), origin, Source.SET), parts[length:]


def _check_behavior(behaviors: Any, parts: list[str], origin: str) -> None:
    """Reject an unlisted behaviour. A misspelt name would silently add a second behaviour."""
    if not isinstance(behaviors, dict):
        return
    name, _ = _next_key(behaviors, parts, origin)
    if name not in behaviors:
        nearest = nearest_name(parts[0], behaviors)
        hint = f"Did you mean {nearest!r}?" if nearest else f"It has {', '.join(behaviors)}."
        raise CorralError(f"{origin}: the configuration has no behavior {parts[0]!r}. {hint}")


def _with_origin(value: Any, origin: str) -> Any:
    if isinstance(value, dict):
        return {
            Key(str(key), origin, Source.SET): _with_origin(item, origin)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_with_origin(each, origin) for each in value]
    if isinstance(value, int) and abs(value) >= 10**MAX_DIGITS:
        raise CorralError(f"{origin}: a number has over {MAX_DIGITS} digits.")
    return value if isinstance(value, int | float | None) else str(value)  # A date is text.
