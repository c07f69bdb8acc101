"""How one configuration differs from another."""

import json
from collections.abc import Iterator, Mapping
from typing import Any


def list_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    """Yield a phrase for each changed setting, such as `hyperparameters.beta from 0 to 1`.

    Args:
        before: A section as plain data.
        after: The same section.
    """
    for key in {**before, **after}:
        old, new = before.get(key), after.get(key)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            yield from (f"{key}.{change}" for change in list_changes(old, new))
        elif old == new:
            continue
        elif isinstance(old, Mapping | list) or isinstance(new, Mapping | list):
            yield f"{key} {'added' if old is None else 'removed' if new is None else 'edited'}"
        elif key in before:  # Or else it is a setting that an earlier release did not have.
            yield f"{key} from {_spell(old)} to {_spell(new)}"


def _spell(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
