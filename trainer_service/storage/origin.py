"""Where a behaviour's training starts from."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from trainer_service.buffers.replay_buffer import ReplayBuffer
from trainer_service.compute.workshop import Workshop
from trainer_service.config.run import RunSettings
from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import LATEST
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.unity_package import UnityPackage
from trainer_service.storage.archive import Archive
from trainer_service.storage.checkpoint import Checkpoint
from trainer_service.storage.metadata import SelfPlayState, StepCounts
from trainer_service.storage.mlagents.runs import read_rating
from trainer_service.storage.mlagents.weights import read_mlagents_checkpoint
from trainer_service.storage.tensors import check_policy_fits, initialize_from, resume_from

log = logging.getLogger(__name__)

_AS_MLAGENTS = UnityPackage(image_order_override="chw")  # It reads every image so.
_PER_SENSOR = re.compile(r"(\.images\.|\.normalizer\.sensors\.)(\d+)(?=\.)")


class Origin(NamedTuple):
    """All but the weights.

    Attributes:
        progress: The step and the ledger.
        version: How many updates the policy has had.
        self_play: The ratings and the turn.
        opponents: The weights of the snapshots.
    """

    progress: StepCounts = StepCounts()
    version: int = 0
    self_play: SelfPlayState = SelfPlayState()
    opponents: Mapping[int, bytes] = {}


def restore(
    state: Mapping[str, Tensor],
    shop: Workshop,
    run: RunSettings,
    archive: Archive,
    resumed: Checkpoint | None,
) -> Origin:
    """Load the first that exists: the run's own checkpoint, ML-Agents' in its place, another run's.

    Args:
        state: The optimizer's tensors.
        shop: What it was built with.
        run: The run's settings.
        archive: The behaviour's.
        resumed: Its own checkpoint, if it goes on from one.

    Raises:
        CorralError: What should be loaded cannot be.
    """
    name, options = shop.spec.name, run.checkpoint_settings
    if resumed is not None:
        metadata = resumed.metadata
        log.info("Resuming %s from step %d.", name, metadata.step)
        resume_from(resumed, state, run.for_behavior(name).model_dump(mode="json"))
        shop.set_random_state(metadata.random)
        progress = StepCounts(metadata.step, metadata.ledger, metadata.heard)
        self_play = metadata.self_play or SelfPlayState()
        return Origin(progress, metadata.policy_version, self_play, resumed.opponents)
    if options.resume and (path := archive.foreign).exists():
        step, tensors = read_mlagents_checkpoint(path, state)
        check_policy_fits(path, tensors, state)
        log.info("Resuming %s from step %d of ML-Agents' %s.", name, step, path)
        _warn_of_scrambled_images(shop.spec, _AS_MLAGENTS, path)
        initialize_from(path, tensors, state)
        rating = read_rating(path)
        return Origin(
            StepCounts(step), 0, SelfPlayState({} if rating is None else {LATEST: rating})
        )

    initial = archive.initial_checkpoint(options)
    if options.resume and not options.inference:
        archive.set_models_aside()
    if initial:
        if isinstance(initial, Checkpoint):
            path, stored = initial.path, initial.metadata.spec
            shop.spec.check_sensor_order(stored.sensor_names, path)
            tensors, package = _follow_sensors(initial.tensors, stored, shop.spec), stored.package
        else:
            path, package = initial, _AS_MLAGENTS
            tensors = read_mlagents_checkpoint(initial, state).tensors
        _warn_of_scrambled_images(shop.spec, package, path)
        log.info("Initializing %s from %s.", name, path)
        initialize_from(path, tensors, state)
    elif options.resume or options.inference:
        log.warning("%s has no checkpoint, so it starts untrained.", name)
    return Origin()


def _follow_sensors(
    tensors: Mapping[str, Array], stored: BehaviorSpec, spec: BehaviorSpec
) -> dict[str, Array]:
    """Give each sensor's encoder and normaliser to its new place, if others have come or gone."""
    before, now = stored.sensor_names, spec.sensor_names
    places = {i: now.index(n) for i, n in enumerate(before) if before.count(n) == now.count(n) == 1}

    def move(match: re.Match[str]) -> str:
        index = int(match[2])
        unclaimed = "gone" if index in places.values() else index  # A renamed sensor stays.
        return f"{match[1]}{places.get(index, unclaimed)}"

    return {_PER_SENSOR.sub(move, name): tensor for name, tensor in tensors.items()}


def _warn_of_scrambled_images(spec: BehaviorSpec, trained_with: UnityPackage, path: Path) -> None:
    package = spec.package
    if (
        spec.depends_on_image_order
        and package.has_channels_first
        and package.reorders_images_of(trained_with)
    ):
        log.warning(
            "%s was trained on images in another order than %s has now, and must relearn them.",
            *(path, spec.name),
        )


def restore_experience(experience: ReplayBuffer | None, archive: Archive) -> None:
    """Load the replay buffer of a run that is resumed, if it saved one. It can do without.

    Args:
        experience: Still empty.
        archive: The behaviour's.
    """
    try:
        if experience:
            experience.load(archive.replay)
    except CorralError as error:
        log.warning("The replay buffer starts empty, without %s: %s", archive.replay, error)
