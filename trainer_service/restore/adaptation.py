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
    """The tensors to load, how the scene has changed, and the `inherited_entries`."""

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
    """Fit a checkpoint, which is ML-Agents' if it is a path, to an optimizer's `state`.

    Raises:
        CorralError: It cannot be told how a sensor has changed, and `changed_at` does not say.
    """
    fresh = {name: t.detach().cpu().numpy() for name, t in without_adam(state).items()}
    if isinstance(initial, Path):
        theirs = read_mlagents_checkpoint(initial, state)
        saved = theirs.tensors
        old = infer_spec(initial, theirs, spec, fresh, changed_at)
        statistics = read_statistics(old, saved, None)
    else:
        saved = initial.tensors
        old = initial.metadata.spec
        statistics = read_statistics(old, saved, initial)
    change = SceneChange(old, spec, changed_at, partial(find_ray_change, statistics))

    tensors = saved
    if not change.is_empty:
        _report_change(change, changed_at)
        tensors = grow(without_adam(saved), fresh, change, settings)
        if has_hypernetwork(tensors) and not has_hypernetwork(saved):
            _warn_of_hypernetwork(spec, saved, tensors)
    constants = find_constants(change, statistics)
    if constants and (renewed := renew_constants(tensors, fresh, change, settings, constants)):
        tensors = {**tensors, **renewed}
        for index, values in constants.items():
            log.info(
                "Of the %d entries of the sensor %r, %d never changed, and now count as new.",
                *(len(values), spec.observations[index].name, np.isfinite(values).sum()),
            )
    return Adapted(tensors, change, inherited_entries(spec, change, constants))


def _report_change(change: SceneChange, changed_at: ChangedEntries) -> None:
    behavior = change.new.name
    log.info("%s has changed. %s", behavior, " ".join(change.describe()))
    both = *change.old.observations, *change.new.observations
    for name in changed_at.keys() - {each.name for each in both} - set(map(plain_name, both)):
        log.warning("--changed-at names %r, which is no sensor of %s.", name, behavior)


def _warn_of_hypernetwork(
    spec: BehaviorSpec, saved: Mapping[str, Array], grown: Mapping[str, Array]
) -> None:
    before, after = (
        sum(tensor.nbytes for name, tensor in each.items() if name.startswith("policy.")) // 1000
        for each in (saved, grown)
    )
    log.warning(
        "The goal signal takes the model of %s from %s kB to %s kB, since goal_conditioning_type "
        "is hyper. With none, which --auto chooses, a goal is an input like any other.",
        *(spec.name, f"{before:,}", f"{after:,}"),
    )
