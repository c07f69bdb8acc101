"""What a checkpoint knows about the values of each entry of its vector sensors."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from trainer_service.core.arrays import Array, Bools
from trainer_service.core.scene_change import SceneChange
from trainer_service.core.specs import BehaviorSpec
from trainer_service.diagnostics.experience import Experience
from trainer_service.runs.checkpoint import Checkpoint

_INHERITED = "inherited."  # the prefix of the masks' names in a checkpoint's evidence
_ROUNDING = 0.01  # relative error of a normaliser's sum of squares, after many updates in float32


class EntryStatistics(NamedTuple):
    """What one sensor's entries have been. Each array has an element for each entry.

    Attributes:
        is_constant: Whether the entry had only one value in all of the network's training.
    """

    mean: Array
    mean_square: Array
    is_constant: Bools


def read_statistics(
    spec: BehaviorSpec, tensors: Mapping[str, Array], checkpoint: Checkpoint | None
) -> dict[int, EntryStatistics]:
    """Return the statistics of the vector sensors that have any, by sensor index.

    Args:
        checkpoint: None for a checkpoint of ML-Agents, which has only `tensors`.
    """
    experience = None
    has_cloned = False
    if checkpoint is not None:
        experience = Experience.from_arrays(spec, checkpoint.evidence)
        cloning = checkpoint.metadata.settings.get("behavioral_cloning") or {}
        has_cloned = bool(cloning.get("demo_path"))

    found = {}
    for index, sensor in enumerate(spec.observations):
        if not sensor.is_flat or sensor.size == 0:
            continue
        statistics = _from_normalizer(tensors, index, sensor.size)
        if checkpoint and experience:
            # The experience is exact, but covers only this run. A normaliser also covers the runs
            # that this run was initialised from.
            if statistics:
                was_unused = statistics.is_constant
            else:
                was_unused = ~_was_used_by_earlier_runs(checkpoint, index)
            low, high, mean, variance = experience.sensors[index]
            statistics = EntryStatistics(mean, variance + mean**2, (low == high) & was_unused)
        if statistics is None:
            continue
        if has_cloned:  # The demonstrations may have had other values than the scene.
            statistics = statistics._replace(is_constant=np.zeros(sensor.size, bool))
        found[index] = statistics
    return found


def find_constants(
    change: SceneChange, statistics: Mapping[int, EntryStatistics]
) -> dict[int, Array]:
    """Return each constant entry's value, and NaN for other entries, by present sensor index."""
    constants = {}
    for index, match in change.sensors.items():
        known = statistics.get(match.old_index)
        if known is None:
            continue
        values = np.where(known.is_constant, known.mean, np.nan)
        values = match.entries.apply(values, np.nan)
        if not np.isnan(values).all():
            constants[index] = values
    return constants


def inherited_entries(
    spec: BehaviorSpec, change: SceneChange | None, constants: Mapping[int, Array]
) -> dict[str, Array]:
    """Mask the entries that earlier runs may have learned to use, for a checkpoint's evidence.

    Args:
        change: None for a run that begins untrained.
    """
    matches = change.sensors if change else {}
    masks = {}
    for index, sensor in enumerate(spec.observations):
        if not sensor.is_flat:
            continue
        is_used = np.zeros(sensor.size, bool)
        if match := matches.get(index):
            is_used = match.entries.apply(np.ones(match.entries.old_size, bool), if_new=False)
            is_used &= np.isnan(constants.get(index, np.nan))
        masks[f"{_INHERITED}{index}"] = is_used
    return masks


def stored_inherited_entries(checkpoint: Checkpoint) -> dict[str, Array]:
    return {name: each for name, each in checkpoint.evidence.items() if name.startswith(_INHERITED)}


def _was_used_by_earlier_runs(checkpoint: Checkpoint, index: int) -> Bools:
    """Mask the entries of a sensor that may have varied before the checkpoint's experience."""
    if checkpoint.metadata.evidence.get("has_dropped_experience"):
        return np.array(True)  # Any entry may have been in use before the scene changed.
    if_no_mask = np.array(not checkpoint.metadata.evidence.get("began_untrained"))
    return checkpoint.evidence.get(f"{_INHERITED}{index}", if_no_mask)


def _from_normalizer(tensors: Mapping[str, Array], index: int, size: int) -> EntryStatistics | None:
    """Read a sensor's statistics from the policy's normaliser, if that has seen the sensor.

    A normaliser begins with an imaginary sample of mean 0 and variance 1, which is removed here.
    """
    prefix = f"policy.normalizer.sensors.{index}."
    if f"{prefix}mean" not in tensors or tensors[f"{prefix}mean"].shape != (size,):
        return None
    mean = tensors[f"{prefix}mean"].astype(float)
    std = tensors[f"{prefix}std"].astype(float)
    count = tensors[f"{prefix}count"] - tensors[f"{prefix}skipped"]
    if (count < 2).all():
        return None
    is_just_added = (mean == 0) & (std == 1)  # No update has seen such an entry yet.
    count = np.where(is_just_added, 1, count)
    samples = np.maximum(1, count - 1)
    # The imaginary sample gives even a constant entry this sum of squared deviations.
    squares_if_constant = 1 + mean**2 * count / samples
    is_constant = count * std**2 <= (1 + _ROUNDING) * squares_if_constant
    mean_square = (count * (std**2 + mean**2) - 1) / samples
    return EntryStatistics(mean * count / samples, mean_square, is_constant)
