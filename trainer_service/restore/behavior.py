"""Loading the checkpoint that a behaviour starts from: its own, ML-Agents', or another run's."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from trainer_service.compute.workshop import Workshop
from trainer_service.config.behavior import ENCODER_KEY, GOAL_KEY, BehaviorSettings
from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import LATEST_SNAPSHOT, Episode
from trainer_service.core.scene_change import ChangedEntries
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.unity_package import UnityPackage
from trainer_service.diagnostics.weak_start import SourceScore
from trainer_service.restore.adaptation import adapt_to_scene
from trainer_service.restore.entry_statistics import inherited_entries, stored_inherited_entries
from trainer_service.restore.mlagents_weights import infer_settings, read_mlagents_checkpoint
from trainer_service.restore.source_score import find_source_score
from trainer_service.restore.start import BehaviorStart
from trainer_service.restore.tensors import check_policy_fits, initialize_from, resume_from
from trainer_service.runs import mlagents
from trainer_service.runs.checkpoint import Checkpoint
from trainer_service.runs.metadata import SelfPlayState, StepCounts

log = logging.getLogger(__name__)

# ML-Agents reads every image with its channels first, whichever Unity package sent the image.
_MLAGENTS_PACKAGE = UnityPackage(image_order_override="chw")


class RestoredBehavior(NamedTuple):
    """One behaviour's state to start from, apart from its tensors.

    Attributes:
        inherited: Masks of the sensor entries that earlier runs have learned to use.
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
    """Return the settings of the checkpoint that a behaviour starts from, if there is one.

    ML-Agents stores no settings, so those of its checkpoints are inferred from the tensors.
    """
    source = start.source
    if source is None:
        return None
    if isinstance(source, Path):
        return infer_settings(read_mlagents_checkpoint(source, {}).tensors)
    if start.resumed:
        return source.metadata.settings
    # A setting for a kind of sensor that the source lacked had no effect, and need not be kept.
    sensors = source.metadata.spec.observations
    unused = set()
    if not any(sensor.is_goal for sensor in sensors):
        unused.add(GOAL_KEY)
    if not any(sensor.is_image for sensor in sensors):
        unused.add(ENCODER_KEY)
    return _without_keys(source.metadata.settings, unused)


def restore_behavior(
    state: Mapping[str, Tensor], shop: Workshop, settings: BehaviorSettings, start: BehaviorStart
) -> RestoredBehavior:
    """Overwrite an optimizer's tensors, `state`, with those that the behaviour starts from."""
    _check_layer_norm(start, settings)
    if start.resumed:
        return _resume(start.resumed, state, shop, settings)
    if start.resumed_mlagents:
        return _resume_mlagents(start.resumed_mlagents, state, shop.spec)
    if start.initial:
        return _initialize(start.initial, state, shop.spec, settings, start.changed_at or {})
    return RestoredBehavior(inherited=inherited_entries(shop.spec, change=None, constants={}))


def _resume(
    checkpoint: Checkpoint, state: Mapping[str, Tensor], shop: Workshop, settings: BehaviorSettings
) -> RestoredBehavior:
    stored = checkpoint.metadata
    log.info("Resuming %s from step %d.", shop.spec.name, stored.step)
    resume_from(checkpoint, state, settings.model_dump(mode="json"))
    shop.set_random_state(stored.random)
    return RestoredBehavior(
        counts=StepCounts(stored.step, stored.ledger, stored.heard),
        policy_version=stored.policy_version,
        self_play=stored.self_play or SelfPlayState(),
        opponents=checkpoint.opponents,
        episode_count=stored.episodes,
        recent_episodes=stored.recent_episodes,
        inherited=stored_inherited_entries(checkpoint),
    )


def _resume_mlagents(
    path: Path, state: Mapping[str, Tensor], spec: BehaviorSpec
) -> RestoredBehavior:
    step, tensors = read_mlagents_checkpoint(path, state)
    check_policy_fits(path, tensors, state)
    log.info("Resuming %s from step %d of ML-Agents' %s.", spec.name, step, path)
    _warn_of_scrambled_images(spec, _MLAGENTS_PACKAGE, path)
    initialize_from(path, tensors, state)
    rating = mlagents.read_rating(path)
    ratings = {} if rating is None else {LATEST_SNAPSHOT: rating}
    return RestoredBehavior(counts=StepCounts(step), self_play=SelfPlayState(ratings))


def _initialize(
    initial: Checkpoint | Path,
    state: Mapping[str, Tensor],
    spec: BehaviorSpec,
    settings: BehaviorSettings,
    changed_at: ChangedEntries,
) -> RestoredBehavior:
    """Start a new run with another run's weights, fitted to the present scene."""
    if isinstance(initial, Checkpoint):
        path = initial.path
        trained_with = initial.metadata.spec.package
    else:
        path = initial
        trained_with = _MLAGENTS_PACKAGE
    log.info("Initializing %s from %s.", spec.name, path)
    adapted = adapt_to_scene(initial, state, spec, settings, changed_at)
    _warn_of_scrambled_images(spec, trained_with, path)
    left_out = initialize_from(path, adapted.tensors, state)
    source_score = find_source_score(initial, settings, adapted.change, left_out)
    return RestoredBehavior(inherited=adapted.inherited, source_score=source_score)


def _without_keys(settings: Mapping[str, Any], keys: set[str]) -> dict[str, Any]:
    """Copy nested settings, and drop some keys at every depth."""
    return {
        key: _without_keys(value, keys) if isinstance(value, Mapping) else value
        for key, value in settings.items()
        if key not in keys
    }


def _check_layer_norm(start: BehaviorStart, settings: BehaviorSettings) -> None:
    """Raise `CorralError` if `layer_norm` differs from the checkpoint's.

    Layer norm has no tensors, so the weights would fit and then compute something else.
    """
    source = start.source
    if source is None:
        return
    if isinstance(source, Checkpoint):
        path = source.path
        was_on = source.metadata.settings["network_settings"].get("layer_norm", False)
    else:
        path = source
        was_on = False  # ML-Agents has no such setting.
    if was_on == settings.network_settings.layer_norm:
        return
    then = "with" if was_on else "without"
    now = "without" if was_on else "with"
    raise CorralError(
        f"{path} was trained {then} layer_norm, and would act wrongly {now} it. Add --auto, "
        f"or set `layer_norm: {str(was_on).lower()}` under network_settings."
    )


def _warn_of_scrambled_images(spec: BehaviorSpec, trained_with: UnityPackage, path: Path) -> None:
    is_reordered = spec.package.has_channels_first and spec.package.reorders_images_of(trained_with)
    if spec.depends_on_image_order and is_reordered:
        log.warning(
            "%s was trained on images in another order than %s has now, and must relearn them.",
            path,
            spec.name,
        )
