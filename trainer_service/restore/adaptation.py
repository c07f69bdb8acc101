"""Adapting another run's checkpoint to the present scene, and logging what was matched."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.arrays import Array
from trainer_service.core.scene_change import ChangedEntries, SceneChange, plain_name
from trainer_service.core.specs import BehaviorSpec
from trainer_service.restore.entry_statistics import (
    find_constants,
    inherited_entries,
    read_statistics,
)
from trainer_service.restore.growth import grow, renew_constants
from trainer_service.restore.mlagents_scene import infer_spec
from trainer_service.restore.mlagents_weights import has_hypernetwork, read_mlagents_checkpoint
from trainer_service.restore.ray_sensors import find_ray_change
from trainer_service.restore.tensors import without_adam
from trainer_service.runs.checkpoint import Checkpoint

log = logging.getLogger(__name__)


class Adapted(NamedTuple):
    """The tensors to load, how the scene has changed, and which entries earlier runs have used."""

    tensors: Mapping[str, Array]
    change: SceneChange
    inherited: Mapping[str, Array]


def adapt_to_scene(
    initial: Checkpoint | Path,
    state: Mapping[str, Tensor],
    spec: BehaviorSpec,
    settings: BehaviorSettings,
    changed_at: ChangedEntries,
) -> Adapted:
    """Fit a checkpoint to an optimizer's `state`. A path is a checkpoint of ML-Agents.

    Raises:
        CorralError: A sensor's change is ambiguous, and `changed_at` does not settle it.
    """
    fresh = {name: t.detach().cpu().numpy() for name, t in without_adam(state).items()}
    if isinstance(initial, Path):
        imported = read_mlagents_checkpoint(initial, state)
        saved = imported.tensors
        old_spec = infer_spec(initial, imported, spec, fresh, changed_at)
        statistics = read_statistics(old_spec, saved, None)
    else:
        saved = initial.tensors
        old_spec = initial.metadata.spec
        statistics = read_statistics(old_spec, saved, initial)
    change = SceneChange(old_spec, spec, changed_at, partial(find_ray_change, statistics))

    tensors = saved
    if not change.is_empty:
        _report_change(change, changed_at)
        tensors = grow(without_adam(saved), fresh, change, settings)
        if has_hypernetwork(tensors) and not has_hypernetwork(saved):
            _warn_of_hypernetwork(spec, saved, tensors)
    constants = find_constants(change, statistics)
    renewed = renew_constants(tensors, fresh, change, settings, constants) if constants else {}
    if renewed:
        tensors = {**tensors, **renewed}
        _report_constants(spec, constants)
    return Adapted(tensors, change, inherited_entries(spec, change, constants))


def _report_change(change: SceneChange, changed_at: ChangedEntries) -> None:
    behavior = change.new.name
    log.info("%s has changed. %s", behavior, " ".join(change.describe()))
    sensors = [*change.old.observations, *change.new.observations]
    known_names = {sensor.name for sensor in sensors} | {plain_name(sensor) for sensor in sensors}
    for name in changed_at.keys() - known_names:
        log.warning("--changed-at names %r, which is no sensor of %s.", name, behavior)


def _report_constants(spec: BehaviorSpec, constants: Mapping[int, Array]) -> None:
    for index, values in constants.items():
        log.info(
            "Of the %d entries of the sensor %r, %d never changed, and now count as new.",
            len(values),
            spec.observations[index].name,
            np.isfinite(values).sum(),
        )


def _policy_size_kb(tensors: Mapping[str, Array]) -> int:
    sizes = [tensor.nbytes for name, tensor in tensors.items() if name.startswith("policy.")]
    return sum(sizes) // 1000


def _warn_of_hypernetwork(
    spec: BehaviorSpec, saved: Mapping[str, Array], grown: Mapping[str, Array]
) -> None:
    log.warning(
        "The goal signal takes the model of %s from %s kB to %s kB, since goal_conditioning_type "
        "is hyper. With `goal_conditioning_type: none`, which --auto chooses, a goal is an "
        "ordinary input and the model stays small.",
        spec.name,
        f"{_policy_size_kb(saved):,}",
        f"{_policy_size_kb(grown):,}",
    )
