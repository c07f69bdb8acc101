"""Observations and actions in the form that the environments and `corral.load_model` share."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.simulation import Actions, AgentSteps
from trainer_service.core.specs import ActionSpec

_Value = TypeVar("_Value")


def sensor_keys(names: Sequence[str]) -> list[str]:
    """Return the sensors' names, or `obs_0`, `obs_1` and so on if a name is empty or repeated."""
    if all(names) and len(set(names)) == len(names):
        return list(names)
    return [f"obs_{index}" for index in range(len(names))]


def pack_observations(names: Sequence[str], values: Sequence[_Value]) -> _Value | dict[str, _Value]:
    """Return a lone sensor's value, or a dict by sensor."""
    if len(values) == 1:
        return values[0]
    return dict(zip(sensor_keys(names), values, strict=True))


def observations_at(entries: AgentSteps, rows: list[int]) -> list[Any]:
    """Copy the observations of some agents, each packed as `pack_observations` packs it."""
    by_sensor = [readings[rows] for readings in entries.observations]
    if len(by_sensor) == 1:
        return list(by_sensor[0])
    keys = sensor_keys(entries.spec.sensor_names)
    return [dict(zip(keys, values, strict=True)) for values in zip(*by_sensor, strict=True)]


def mask_info(mask: Array, spec: ActionSpec) -> dict[str, Any]:
    """Put one agent's mask, [C], in an info, in the form that its action space's `sample` takes."""
    if not spec.branches:
        return {}
    branches = np.split(mask.astype(np.int8), np.cumsum(spec.branch_sizes)[:-1])
    discrete = branches[0] if spec.branches == 1 else tuple(branches)
    if spec.continuous_size:
        return {"action_mask": {"continuous": None, "discrete": discrete}}
    return {"action_mask": discrete}


def joined_mask(mask: Any) -> Array:
    """Join the branches of a mask from `mask_info`. Any other mask is returned as an array."""
    if isinstance(mask, Mapping):
        mask = mask["discrete"]
    is_by_branch = isinstance(mask, tuple) and np.ndim(mask[0]) > 0
    if is_by_branch:
        mask = np.concatenate(mask)
    return np.asarray(mask, np.float32)


def pack_actions(actions: Actions) -> Any:
    """Return R agents' actions, as a vector environment takes them."""
    continuous = actions.continuous
    discrete = actions.discrete.astype(np.int64)
    branches = discrete.shape[1]
    if branches == 0:
        return continuous
    if branches == 1:
        discrete = discrete[:, 0]
    if continuous.shape[1] == 0:
        return discrete
    return {"continuous": continuous, "discrete": discrete}


def unpack_actions(action: Any, spec: ActionSpec, rows: int) -> Actions:
    """Check the user's action for `rows` agents, and clip it to Unity's range.

    Raises:
        CorralError: The action does not fit the action space.
    """
    only_kind = "discrete" if spec.branches else "continuous"
    parts = action if isinstance(action, Mapping) else {only_kind: action}
    try:
        continuous = _by_agent(parts.get("continuous", ()), rows, spec.continuous_size)
        discrete = _by_agent(parts.get("discrete", ()), rows, spec.branches)
        is_choice = (discrete % 1 == 0) & (discrete >= 0) & (discrete < spec.branch_sizes)
        is_valid = is_choice.all() and not np.isnan(continuous).any()
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise CorralError(
            f"{action!r:.200} is not an action of {rows} agent(s) with {spec.describe()}."
        )
    return Actions(continuous.clip(-1, 1), discrete.astype(np.int32))


def _by_agent(values: Any, rows: int, columns: int) -> Array:
    """Return [rows, columns]. Only axes of length 1 may differ, or a transposed array would fit."""
    array = np.asarray(values, np.float32)
    shaped = array.reshape(rows, columns)
    if array.size and array.squeeze().shape != shaped.squeeze().shape:
        raise ValueError
    return shaped
