"""What a checkpoint knows about the values of each entry of its vector sensors."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from trainer_service.core.arrays import Array, Bools
from trainer_service.core.scene_change import SceneChange
from trainer_service.core.specs import BehaviorSpec
from trainer_service.diagnostics.experience import Experience
from trainer_service.runs.checkpoint import Checkpoint

_INHERITED = "inherited."
_ROUNDING = 0.01  # of a normaliser's sum of squares, after many updates in float32


class EntryStatistics(NamedTuple):
    """Arrays have an element for each of a sensor's entries.

    Attributes:
        is_constant: Whether the network has never been trained on any value but the mean.
    """

    mean: Array
    mean_square: Array
    is_constant: Bools


def read_statistics(
    spec: BehaviorSpec, tensors: Mapping[str, Array], checkpoint: Checkpoint | None
) -> dict[int, EntryStatistics]:
    """Return them by sensor index, where known. One of ML-Agents has only `tensors`."""
    experience = checkpoint and Experience.from_arrays(spec, checkpoint.evidence)
    cloning = checkpoint and checkpoint.metadata.settings.get("behavioral_cloning")
    found = {}
    for index, sensor in enumerate(spec.observations):
        if not (sensor.is_flat and sensor.size):
            continue
        statistics = _from_normalizer(tensors, index, sensor.size)
        if checkpoint and experience:
            low, high, mean, variance = experience.sensors[index]
            # The evidence is exact, but only of this run. A normaliser goes back to the first.
            was_unused = statistics.is_constant if statistics else ~_inherited(checkpoint, index)
            statistics = EntryStatistics(mean, variance + mean**2, (low == high) & was_unused)
        if statistics and cloning and cloning.get("demo_path"):  # The demos may have other values.
            statistics = statistics._replace(is_constant=np.zeros(sensor.size, bool))
        if statistics:
            found[index] = statistics
    return found


def find_constants(
    change: SceneChange, statistics: Mapping[int, EntryStatistics]
) -> dict[int, Array]:
    """By present sensor index, the value of each entry that was constant, and NaN for others."""
    constants = {}
    for index, match in change.sensors.items():
        if (known := statistics.get(match.old_index)) is None:
            continue
        values = np.where(known.is_constant, known.mean, np.nan)
        values = match.entries.apply(values, np.nan)
        if not np.isnan(values).all():
            constants[index] = values
    return constants


def inherited_entries(
    spec: BehaviorSpec, change: SceneChange | None, constants: Mapping[int, Array]
) -> dict[str, Array]:
    """Mark the entries that earlier runs may have learned to use, as arrays for the evidence."""
    arrays = {}
    for index, sensor in enumerate(spec.observations):
        if sensor.is_flat:
            is_used = np.zeros(sensor.size, bool)
            if change and (match := change.sensors.get(index)):
                is_used = match.entries.apply(np.ones(match.entries.old_size, bool), False)
                is_used &= np.isnan(constants.get(index, np.nan))
            arrays[f"{_INHERITED}{index}"] = is_used
    return arrays


def stored_inherited_entries(checkpoint: Checkpoint) -> dict[str, Array]:
    return {name: each for name, each in checkpoint.evidence.items() if name.startswith(_INHERITED)}


def _inherited(checkpoint: Checkpoint, index: int) -> Bools:
    if checkpoint.metadata.evidence.get("has_dropped_experience"):
        return np.array(True)  # Any entry may have been in use before the scene changed.
    unknown = np.array(not checkpoint.metadata.evidence.get("began_untrained"))
    return checkpoint.evidence.get(f"{_INHERITED}{index}", unknown)


def _from_normalizer(tensors: Mapping[str, Array], index: int, size: int) -> EntryStatistics | None:
    """Take the normaliser's imaginary first sample, of mean 0 and variance 1, out again."""
    prefix = f"policy.normalizer.sensors.{index}."
    if f"{prefix}mean" not in tensors or tensors[f"{prefix}mean"].shape != (size,):
        return None
    mean, std = (tensors[prefix + name].astype(float) for name in ("mean", "std"))
    count = tensors[f"{prefix}count"] - tensors[f"{prefix}skipped"]
    if (count < 2).all():
        return None
    count = np.where((mean == 0) & (std == 1), 1, count)  # It was added since the last update.
    samples = np.maximum(1, count - 1)
    is_constant = count * std**2 <= (1 + _ROUNDING) * (1 + mean**2 * count / samples)
    mean_square = (count * (std**2 + mean**2) - 1) / samples
    return EntryStatistics(mean * count / samples, mean_square, is_constant)
