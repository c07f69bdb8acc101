"""Working out the sensors and actions that a checkpoint of ML-Agents was trained with.

ML-Agents stores no sensor's name, and the shapes only in the model beside the checkpoint. Unity
sorts sensors by name, so those that are still there are in the same order.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.scene_change import (
    ChangedEntries,
    changed_at_flag,
    frames_of,
    positions_for,
    with_stacks,
)
from trainer_service.core.specs import BehaviorSpec, ObservationSpec
from trainer_service.restore.mlagents_weights import (
    MLAgentsCheckpoint,
    has_hypernetwork,
    read_actions,
)

_FIRST_LAYER = "policy.trunk.body.layers.0.weight"
_Shape = tuple[int, ...]
_Pairs = frozenset[tuple[int, int]]  # of an old index and a present one


def infer_spec(
    path: Path,
    saved: MLAgentsCheckpoint,
    spec: BehaviorSpec,
    fresh: Mapping[str, Array],
    changed: ChangedEntries,
) -> BehaviorSpec:
    """Return the earlier scene's spec, with the names that its sensors have in `spec`.

    Args:
        fresh: The tensors of the network for `spec`.

    Raises:
        CorralError: It cannot be told, and the message says what to add.
    """
    shapes = _read_shapes(path, saved.step) or _shapes_from_weights(path, saved, spec, fresh)
    present = _align(path, shapes, spec.observations, changed)
    keeps_goals = has_hypernetwork(saved.tensors) or not has_hypernetwork(fresh)
    sensors = []
    for index, shape in enumerate(shapes):
        if (sensor := present.get(index)) is None:
            sensors.append(ObservationSpec(f"obs_{index}", shape))
        else:
            name = with_stacks(sensor.name, _count_stacks(path, shape, sensor, changed))
            is_goal = sensor.is_goal and keeps_goals
            sensors.append(replace(sensor, name=name, shape=shape, is_goal=is_goal))
    return replace(spec, observations=tuple(sensors), actions=read_actions(path))


def _read_shapes(path: Path, step: int) -> list[_Shape]:
    """Read the inputs of the model that was exported with a checkpoint, if it is still there."""
    folder = path.absolute().parent
    numbered = folder / f"{folder.name}-{step}.onnx"
    for model in (path.with_suffix(".onnx"), numbered, folder.parent / f"{folder.name}.onnx"):
        with suppress(OSError, DecodeError):
            ports = onnx.load_from_string(model.read_bytes()).graph.input
            axes = {port.name: port.type.tensor_type.shape.dim[1:] for port in ports}
            count = sum(name.startswith("obs_") for name in axes)
            if count and all(f"obs_{i}" in axes for i in range(count)):
                return [tuple(axis.dim_value for axis in axes[f"obs_{i}"]) for i in range(count)]
    return []


def _shapes_from_weights(
    path: Path, saved: MLAgentsCheckpoint, spec: BehaviorSpec, fresh: Mapping[str, Array]
) -> list[_Shape]:
    """The first layer shows only how many values all sensors had together."""
    shapes = [sensor.shape for sensor in spec.observations]
    before = saved.tensors.get(_FIRST_LAYER)
    now = fresh.get(_FIRST_LAYER)
    if before is None or now is None or len(before) != len(now) or before.shape == now.shape:
        return shapes
    has_only_vectors = not any(".images." in n or ".attention." in n for n in saved.tensors)
    if len(shapes) == len(shapes[0]) == 1 and has_only_vectors:
        return [before.shape[1:]]
    raise CorralError(
        f"The sensors of {spec.name} have changed since {path}, which does not say what they were. "
        f"Copy the model that ML-Agents exported with it to {path.with_suffix('.onnx')}."
    )


def _align(
    path: Path,
    shapes: Sequence[_Shape],
    sensors: Sequence[ObservationSpec],
    changed: ChangedEntries,
) -> dict[int, ObservationSpec]:
    """Pair as many as possible in order, equal shapes first. Return the sensors by old index."""
    if shapes == [sensor.shape for sensor in sensors]:
        return dict(enumerate(sensors))
    is_new = [0 < len(positions_for(changed, each)) == frames_of(each)[1] for each in sensors]
    if len(sensors) - sum(is_new) < len(shapes):  # Then the flag is about entries or stacking.
        is_new = [False] * len(sensors)

    @cache
    def best(old: int, new: int) -> tuple[int, frozenset[_Pairs]]:
        """Return the highest score from these indices on, and some pairings that reach it."""
        if old == len(shapes) or new == len(sensors):
            return 0, frozenset([frozenset()])
        options = [best(old + 1, new), best(old, new + 1)]
        if len(shapes[old]) == len(sensors[new].shape) and not is_new[new]:
            score, pairings = best(old + 1, new + 1)
            score += 3 if shapes[old] == sensors[new].shape else 2
            options.append((score, frozenset(each | {(old, new)} for each in pairings)))
        top = max(score for score, _ in options)
        tied = {each for score, pairings in options if score == top for each in pairings}
        return top, frozenset(sorted(tied, key=sorted)[:8])

    pairings = best(0, 0)[1]
    if len(pairings) == 1:
        return {old: sensors[new] for old, new in min(pairings)}
    paired = [{new for _, new in each} for each in pairings]
    doubtful = [sensors[i] for i in sorted(set.union(*paired) - set.intersection(*paired))]
    advice = "".join(
        f"\n  If {each.name!r} is new: {changed_at_flag(each, range(frames_of(each)[1]))}"
        for each in doubtful
    )
    raise CorralError(
        f"{path} had sensors of the shapes {', '.join(str(list(each)) for each in shapes)}, and "
        "ML-Agents stores no names, so corral cannot tell which are still there. "
        + (f"Add the flag that is right:{advice}" if doubtful else "")
        + ("" if doubtful else "Resume it once in corral with the earlier build, which names them.")
    )


def _count_stacks(
    path: Path, shape: _Shape, sensor: ObservationSpec, changed: ChangedEntries
) -> int:
    """Tell more stacked observations from more entries in each."""
    stacks, size = frames_of(sensor)
    old_total = shape[0 if sensor.is_image else -1]
    if old_total % stacks:
        return old_total // size if old_total % size == 0 else 1
    if stacks == 1 or old_total == stacks * size or old_total % size:
        return stacks
    old_size = old_total // stacks
    if_resized = range(*sorted((old_size, size)))
    if_restacked = range(abs(stacks * size - old_total))
    if positions := positions_for(changed, sensor):
        return old_total // size if len(positions) == len(if_restacked) else stacks
    raise CorralError(
        f"The sensor {sensor.name!r} had {old_total} entries in {path}, and ML-Agents does not "
        "store how they were stacked. Add the flag that is right:"
        f"\n  If it stacked {old_total // size} of {size}: {changed_at_flag(sensor, if_restacked)}"
        f"\n  If it stacked {stacks} of {old_size}: {changed_at_flag(sensor, if_resized)}"
    )
