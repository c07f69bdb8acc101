"""Loading the checkpoint that a behaviour starts from: its own, ML-Agents', or another run's."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from trainer_service.compute.workshop import Workshop
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import LATEST_SNAPSHOT, Episode
from trainer_service.core.scene_change import ChangedEntries, SceneChange, plain_name
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.unity_package import UnityPackage
from trainer_service.restore.growth import grow
from trainer_service.restore.mlagents_weights import infer_settings, read_mlagents_checkpoint
from trainer_service.restore.start import BehaviorStart
from trainer_service.restore.tensors import (
    check_policy_fits,
    initialize_from,
    resume_from,
    without_adam,
)
from trainer_service.runs import mlagents
from trainer_service.runs.checkpoint import Checkpoint
from trainer_service.runs.metadata import (
    SelfPlayState,
    StepCounts,
)

log = logging.getLogger(__name__)

_MLAGENTS_PACKAGE = UnityPackage(image_order_override="chw")  # ML-Agents reads all images so.


class RestoredBehavior(NamedTuple):
    """One behaviour's state to start from, apart from its tensors."""

    counts: StepCounts = StepCounts()
    policy_version: int = 0
    self_play: SelfPlayState = SelfPlayState()
    opponents: Mapping[int, bytes] = {}
    episode_count: int = 0
    recent_episodes: Sequence[Episode] = ()


def stored_settings(start: BehaviorStart) -> Mapping[str, Any] | None:
    """Return the settings of the checkpoint, which for ML-Agents are only what its tensors show."""
    if isinstance(source := start.source, Path):
        return infer_settings(read_mlagents_checkpoint(source, {}).tensors)
    return source and source.metadata.settings


def restore_behavior(
    state: Mapping[str, Tensor], shop: Workshop, settings: BehaviorSettings, start: BehaviorStart
) -> RestoredBehavior:
    """Overwrite an optimizer's tensors, `state`, with those that the behaviour starts from."""
    spec, name = shop.spec, shop.spec.name
    _check_layer_norm(start, settings)
    if resumed := start.resumed:
        stored = resumed.metadata
        log.info("Resuming %s from step %d.", name, stored.step)
        resume_from(resumed, state, settings.model_dump(mode="json"))
        shop.set_random_state(stored.random)
        return RestoredBehavior(
            StepCounts(stored.step, stored.ledger, stored.heard),
            stored.policy_version,
            stored.self_play or SelfPlayState(),
            resumed.opponents,
            stored.episodes,
            stored.recent_episodes,
        )
    if path := start.resumed_mlagents:
        step, tensors = read_mlagents_checkpoint(path, state)
        check_policy_fits(path, tensors, state)
        log.info("Resuming %s from step %d of ML-Agents' %s.", name, step, path)
        _warn_of_scrambled_images(spec, _MLAGENTS_PACKAGE, path)
        initialize_from(path, tensors, state)
        rating = mlagents.read_rating(path)
        self_play = SelfPlayState({} if rating is None else {LATEST_SNAPSHOT: rating})
        return RestoredBehavior(StepCounts(step), self_play=self_play)
    if initial := start.initial:
        path = initial.path if isinstance(initial, Checkpoint) else initial
        log.info("Initializing %s from %s.", name, path)
        if isinstance(initial, Checkpoint):
            package = initial.metadata.spec.package
            tensors = _fit_to_scene(initial, state, spec, settings, start.changed_at or {})
        else:
            package, tensors = _MLAGENTS_PACKAGE, read_mlagents_checkpoint(path, state).tensors
        _warn_of_scrambled_images(spec, package, path)
        initialize_from(path, tensors, state)
    return RestoredBehavior()


def _check_layer_norm(start: BehaviorStart, settings: BehaviorSettings) -> None:
    """Layer norm has no tensors, so the weights would fit and then compute something else."""
    if (source := start.source) is None:
        return
    stored = source.metadata.settings["network_settings"] if isinstance(source, Checkpoint) else {}
    if (was_on := stored.get("layer_norm", False)) != settings.network_settings.layer_norm:
        raise CorralError(
            f"{getattr(source, 'path', source)} was trained {'with' if was_on else 'without'} "
            f"layer_norm, and would act wrongly {'without' if was_on else 'with'} it. Add --auto, "
            f"or set `layer_norm: {str(was_on).lower()}` under network_settings."
        )


def _fit_to_scene(
    initial: Checkpoint,
    state: Mapping[str, Tensor],
    spec: BehaviorSpec,
    settings: BehaviorSettings,
    changed_at: ChangedEntries,
) -> Mapping[str, Array]:
    """Grow the saved networks if the sensors or actions differ, and log what was matched."""
    change = SceneChange(initial.metadata.spec, spec, changed_at)
    if change.is_empty:
        return initial.tensors
    log.info("%s has changed. %s", spec.name, " ".join(change.describe()))
    both = *change.old.observations, *spec.observations
    for name in changed_at.keys() - {each.name for each in both} - set(map(plain_name, both)):
        log.warning("--changed-at names %r, which is no sensor of %s.", name, spec.name)
    fresh = {name: t.detach().cpu().numpy() for name, t in without_adam(state).items()}
    return grow(without_adam(initial.tensors), fresh, change, settings)


def _warn_of_scrambled_images(spec: BehaviorSpec, trained_with: UnityPackage, path: Path) -> None:
    is_reordered = spec.package.has_channels_first and spec.package.reorders_images_of(trained_with)
    if spec.depends_on_image_order and is_reordered:
        log.warning(
            "%s was trained on images in another order than %s has now, and must relearn them.",
            *(path, spec.name),
        )
