"""Where a behaviour's training starts from."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from trainer_service.compute.workshop import Workshop
from trainer_service.config.run import RunSettings
from trainer_service.core.conversation import LATEST
from trainer_service.core.errors import CorralError
from trainer_service.learner.archive import Archive
from trainer_service.learner.books import Progress
from trainer_service.learner.checkpoint import Checkpoint
from trainer_service.learner.ladder import SelfPlayState
from trainer_service.learner.mlagents.runs import read_rating
from trainer_service.learner.mlagents.weights import read_foreign
from trainer_service.learner.restoring import check_policy_fits, initialize_from, resume_from
from trainer_service.optimizers.experience import Experience

log = logging.getLogger(__name__)


class Origin(NamedTuple):
    """All but the weights.

    Attributes:
        progress: The step and the ledger.
        version: How many updates the policy has had.
        self_play: The ratings and the turn.
        opponents: The weights of the snapshots.
    """

    progress: Progress = Progress()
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
        about = resumed.description
        log.info("Resuming %s from step %d.", name, about.step)
        resume_from(resumed, state, run.for_behavior(name).model_dump(mode="json"))
        shop.set_random_state(about.random)
        progress = Progress(about.step, about.ledger, about.heard)
        self_play = about.self_play or SelfPlayState()
        return Origin(progress, about.policy_version, self_play, resumed.opponents)
    if options.resume and (path := archive.foreign).exists():
        step, tensors = read_foreign(path, state)
        check_policy_fits(path, tensors, state)
        log.info("Resuming %s from step %d of ML-Agents' %s.", name, step, path)
        initialize_from(path, tensors, state)
        rating = read_rating(path)
        return Origin(Progress(step), 0, SelfPlayState({} if rating is None else {LATEST: rating}))

    if initial := archive.initial_checkpoint():
        if isinstance(initial, Checkpoint):
            path, tensors = initial.path, initial.tensors
        else:
            path, tensors = initial, read_foreign(initial, state).tensors
        log.info("Initializing %s from %s.", name, path)
        initialize_from(path, tensors, state)
    elif options.resume or options.inference:
        log.warning("%s has no checkpoint, so it starts untrained.", name)
    return Origin()


def restore_experience(experience: Experience, archive: Archive) -> None:
    """Load the replay buffer of a run that is resumed, if it saved one. It can do without.

    Args:
        experience: Still empty.
        archive: The behaviour's.
    """
    try:
        experience.load(archive.replay)
    except CorralError as error:
        log.warning("The replay buffer starts empty, without %s: %s", archive.replay, error)
