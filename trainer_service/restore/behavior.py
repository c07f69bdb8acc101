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
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.unity_package import UnityPackage
from trainer_service.diagnostics.weak_start import SourceScore
from trainer_service.restore.adaptation import adapt_to_scene
from trainer_service.restore.entry_statistics import inherited_entries, stored_inherited_entries
from trainer_service.restore.mlagents_weights import infer_settings, read_mlagents_checkpoint
from trainer_service.restore.source_score import find_source_score
from trainer_service.restore.start import BehaviorStart
from trainer_service.restore.tensors import (
    check_policy_fits,
    initialize_from,
    resume_from,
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
    """One behaviour's state to start from, apart from its tensors.

    Attributes:
        inherited: Which entries earlier runs have learned to use. Every checkpoint passes it on.
    """

    counts: StepCounts = StepCounts()
    policy_version: int = 0
    self_play: SelfPlayState = SelfPlayState()
    opponents: Mapping[int, bytes] = {}
    episode_count: int = 0
    recent_episodes: Sequence[Episode] = ()
    inherited: Mapping[str, Array] = {}
    source_score: SourceScore | None = None


def stored_settings(start: BehaviorStart) -> Mapping[str, Any] | None:
    """Return the settings of the checkpoint, which for ML-Agents are only what its tensors show."""
    if isinstance(source := start.source, Path):
        return infer_settings(read_mlagents_checkpoint(source, {}).tensors)
    if source is None:
        return None
    has_goal = any(sensor.is_goal for sensor in source.metadata.spec.observations)
    settings = source.metadata.settings
    return settings if has_goal or start.resumed else _without_goal_conditioning(settings)


def restore_behavior(
    state: Mapping[str, Tensor], shop: Workshop, settings: BehaviorSettings, start: BehaviorStart
) -> RestoredBehavior:
    """Overwrite an optimizer's tensors, `state`, with those that the behaviour starts from."""
    spec = shop.spec
    name = shop.spec.name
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
            stored_inherited_entries(resumed),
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
        adapted = adapt_to_scene(initial, state, spec, settings, start.changed_at or {})
        package = initial.metadata.spec.package if isinstance(initial, Checkpoint) else None
        _warn_of_scrambled_images(spec, package or _MLAGENTS_PACKAGE, path)
        left_out = initialize_from(path, adapted.tensors, state)
        source = find_source_score(initial, settings, adapted.change, left_out)
        return RestoredBehavior(inherited=adapted.inherited, source_score=source)
    return RestoredBehavior(inherited=inherited_entries(spec, None, {}))


def _without_goal_conditioning(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The setting has had no effect on networks that had no goal, so it need not be kept."""
    return {
        key: _without_goal_conditioning(value) if isinstance(value, Mapping) else value
        for key, value in settings.items()
        if key != "goal_conditioning_type"
    }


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


def _warn_of_scrambled_images(spec: BehaviorSpec, trained_with: UnityPackage, path: Path) -> None:
    is_reordered = spec.package.has_channels_first and spec.package.reorders_images_of(trained_with)
    if spec.depends_on_image_order and is_reordered:
        log.warning(
            "%s was trained on images in another order than %s has now, and must relearn them.",
            *(path, spec.name),
        )
