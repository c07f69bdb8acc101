"""`--set KEY=VALUE`, which changes one setting of a file."""

from typing import Any

import yaml

from trainer_service.config.base import nearest_name
from trainer_service.config.parsing.document import MAX_DIGITS, Key
from trainer_service.core.errors import CorralError

FLAG = "--set"


def assign(data: dict[str, Any], assignment: str) -> None:
    """Change a document in place, as if its author had.

    Args:
        data: From `read_document`.
        assignment: Keys and list indices with dots between them, `=`, and a value in YAML.

    Raises:
        CorralError: It is malformed, or leads nowhere.
    """
    path, equals, text = assignment.partition("=")
    origin = f"{FLAG} {path}"
    if not equals or "" in (parts := path.split(".")):
        raise CorralError(f"{FLAG} takes KEY=VALUE, such as behaviors.Ball.max_steps=1e6.")
    try:
        value = _with_origin(yaml.safe_load(text), origin)
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError):
        raise CorralError(
            f"{origin}: {text!r:.200} is not valid YAML. Put text in quotes."
        ) from None
    if parts[0] == "behaviors" and len(parts) > 2 and "default_settings" not in data:
        _check_behavior(data.get("behaviors"), parts[1:], origin)

    holder: Any = data
    while True:
        key, parts = _next_key(holder, parts, origin)
        if not parts:
            break
        is_section = (isinstance(holder, list) or key in holder) and holder[key] is not None
        if not is_section:
            holder[key] = {}
        holder = holder[key]
    if isinstance(holder, dict):
        holder.pop(key, None)  # Or the old key would stay, with the old origin.
    holder[key] = value


def _next_key(holder: Any, parts: list[str], origin: str) -> tuple[Any, list[str]]:
    if isinstance(holder, list):
        if not (parts[0].isdecimal() and int(parts[0]) < len(holder)):
            raise CorralError(f"{origin}: {parts[0]!r} must be a number below {len(holder)}.")
        return int(parts[0]), parts[1:]
    if not isinstance(holder, dict):
        raise CorralError(f"{origin}: there is a value where {parts[0]!r} would be, not a section.")
    # A behaviour or a parameter may have dots in its name.
    taken = next((n for n in range(len(parts), 1, -1) if ".".join(parts[:n]) in holder), 1)
    return Key(".".join(parts[:taken]), origin), parts[taken:]


def _check_behavior(behaviors: Any, parts: list[str], origin: str) -> None:
    """A misspelt name would quietly make a second behaviour, and leave the real one as it was."""
    if isinstance(behaviors, dict) and _next_key(behaviors, parts, origin)[0] not in behaviors:
        nearest = nearest_name(parts[0], behaviors)
        hint = f"Did you mean {nearest!r}?" if nearest else f"It has {', '.join(behaviors)}."
        raise CorralError(f"{origin}: the configuration has no behavior {parts[0]!r}. {hint}")


def _with_origin(value: Any, origin: str) -> Any:
    if isinstance(value, dict):
        return {Key(str(key), origin): _with_origin(own, origin) for key, own in value.items()}
    if isinstance(value, list):
        return [_with_origin(each, origin) for each in value]
    if isinstance(value, int) and abs(value) >= 10**MAX_DIGITS:
        raise CorralError(f"{origin}: a number has over {MAX_DIGITS} digits.")
    return value if isinstance(value, int | float | None) else str(value)  # A date is text.
