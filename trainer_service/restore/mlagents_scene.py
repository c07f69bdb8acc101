"""Working out the sensors and actions that a checkpoint of ML-Agents was trained with.

ML-Agents stores no sensor's name, and stores the shapes only in the model beside the checkpoint.
Unity sorts sensors by name, so the sensors that remain in the scene are still in the same order.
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
_Pairing = frozenset[tuple[int, int]]  # Each pair is a sensor's old index and its present index.
_SAME_SHAPE_SCORE = 3
_RESIZED_SCORE = 2
_MAX_TIED_PAIRINGS = 8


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
        CorralError: The earlier sensors are ambiguous. The message says what the user must add.
    """
    shapes = _read_shapes(path, saved.step) or _shapes_from_weights(path, saved, spec, fresh)
    present = _align(path, shapes, spec.observations, changed)
    keeps_goals = has_hypernetwork(saved.tensors) or not has_hypernetwork(fresh)
    sensors = []
    for index, shape in enumerate(shapes):
        sensor = present.get(index)
        if sensor is None:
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
            shapes = {port.name: _shape_without_batch(port) for port in ports}
            count = sum(name.startswith("obs_") for name in shapes)
            names = [f"obs_{index}" for index in range(count)]
            if names and all(name in shapes for name in names):
                return [shapes[name] for name in names]
    return []


def _shape_without_batch(port: onnx.ValueInfoProto) -> _Shape:
    return tuple(axis.dim_value for axis in port.type.tensor_type.shape.dim[1:])


def _shapes_from_weights(
    path: Path, saved: MLAgentsCheckpoint, spec: BehaviorSpec, fresh: Mapping[str, Array]
) -> list[_Shape]:
    """Infer the shapes from the first layer, which shows only the sensors' total size."""
    shapes = [sensor.shape for sensor in spec.observations]
    before = saved.tensors.get(_FIRST_LAYER)
    now = fresh.get(_FIRST_LAYER)
    if before is None or now is None:
        return shapes
    has_other_hidden_units = len(before) != len(now)
    if has_other_hidden_units or before.shape == now.shape:
        return shapes
    had_only_vectors = not any(".images." in n or ".attention." in n for n in saved.tensors)
    has_one_vector = len(shapes) == 1 and len(shapes[0]) == 1
    if had_only_vectors and has_one_vector:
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
    """Match the old shapes with the present sensors, and return the sensors by old index."""
    if shapes == [sensor.shape for sensor in sensors]:
        return dict(enumerate(sensors))
    is_new = [_is_declared_new(sensor, changed) for sensor in sensors]
    if len(sensors) - sum(is_new) < len(shapes):  # Then the flag is about entries or stacking.
        is_new = [False] * len(sensors)
    pairings = _best_pairings(shapes, sensors, is_new)
    if len(pairings) > 1:
        raise CorralError(_ask_which_is_new(path, shapes, sensors, pairings))
    (pairing,) = pairings
    return {old: sensors[new] for old, new in pairing}


def _is_declared_new(sensor: ObservationSpec, changed: ChangedEntries) -> bool:
    """Whether `--changed-at` names every entry of a sensor."""
    positions = positions_for(changed, sensor)
    return len(positions) > 0 and len(positions) == frames_of(sensor).size


def _best_pairings(
    shapes: Sequence[_Shape], sensors: Sequence[ObservationSpec], is_new: Sequence[bool]
) -> frozenset[_Pairing]:
    """Pair as many shapes with sensors as their order allows, preferring equal shapes."""

    @cache
    def best(old: int, new: int) -> tuple[int, frozenset[_Pairing]]:
        """Return the highest score from these indices on, and some pairings that reach it."""
        if old == len(shapes) or new == len(sensors):
            return 0, frozenset([frozenset()])
        options = [best(old + 1, new), best(old, new + 1)]
        if len(shapes[old]) == len(sensors[new].shape) and not is_new[new]:
            score, pairings = best(old + 1, new + 1)
            score += _SAME_SHAPE_SCORE if shapes[old] == sensors[new].shape else _RESIZED_SCORE
            options.append((score, frozenset(each | {(old, new)} for each in pairings)))
        top = max(score for score, _ in options)
        tied = {each for score, pairings in options if score == top for each in pairings}
        return top, frozenset(sorted(tied, key=sorted)[:_MAX_TIED_PAIRINGS])

    _, pairings = best(0, 0)
    return pairings


def _ask_which_is_new(
    path: Path,
    shapes: Sequence[_Shape],
    sensors: Sequence[ObservationSpec],
    pairings: frozenset[_Pairing],
) -> str:
    listed = ", ".join(str(list(shape)) for shape in shapes)
    problem = (
        f"{path} had sensors of the shapes {listed}, and ML-Agents stores no names, so corral "
        "cannot tell which sensors are still there."
    )
    paired = [{new for _, new in pairing} for pairing in pairings]
    doubtful = sorted(set.union(*paired) - set.intersection(*paired))
    if not doubtful:
        return (
            f"{problem} Resume that run once in corral with the earlier build, so that the "
            "sensors' names are stored."
        )
    lines = [f"{problem} Add the flag that is right:"]
    for index in doubtful:
        sensor = sensors[index]
        flag = changed_at_flag(sensor, range(frames_of(sensor).size))
        lines.append(f"  If {sensor.name!r} is new: {flag}")
    return "\n".join(lines)


def _count_stacks(
    path: Path, shape: _Shape, sensor: ObservationSpec, changed: ChangedEntries
) -> int:
    """Return how many observations a sensor stacked when it had the old `shape`."""
    stacks, size = frames_of(sensor)
    old_total = shape[0 if sensor.is_image else -1]
    if old_total % stacks != 0:  # The stacking must have changed.
        return old_total // size if old_total % size == 0 else 1
    if stacks == 1 or old_total == stacks * size or old_total % size != 0:
        return stacks
    # Either the stacking or each observation's size has changed, and only the user knows which.
    old_size = old_total // stacks
    if_resized = range(min(old_size, size), max(old_size, size))
    if_restacked = range(abs(stacks * size - old_total))
    if positions := positions_for(changed, sensor):
        return old_total // size if len(positions) == len(if_restacked) else stacks
    raise CorralError(
        f"The sensor {sensor.name!r} had {old_total} entries in {path}, and ML-Agents does not "
        "store how the entries were stacked. Add the flag that is right:"
        f"\n  If it stacked {old_total // size} of {size}: {changed_at_flag(sensor, if_restacked)}"
        f"\n  If it stacked {stacks} of {old_size}: {changed_at_flag(sensor, if_resized)}"
    )
