"""Running a behaviour's updates, of which each is either sound or undone."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from trainer_service.algorithms.optimizer import Optimizer
from trainer_service.compute.workshop import Workshop
from trainer_service.core.arrays import Floats
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import Weights
from trainer_service.core.trajectories import Trajectories
from trainer_service.learner.snapshot import Snapshot
from trainer_service.storage.tensors import copy_into

log = logging.getLogger(__name__)

MAX_FAILURES_IN_A_ROW = 3


class Audience(Protocol):
    """Those who wait for an update."""

    @property
    def is_closed(self) -> bool:
        """Whether they no longer do."""

    @property
    def is_holding(self) -> bool:
        """Whether they stand still."""

    @property
    def wants_draft(self) -> bool:
        """Whether they could use the weights as they are now."""

    def share_draft(self, weights: Weights) -> None:
        """Take them.

        Args:
            weights: Under the version that the update began with.
        """


class Outcome(NamedTuple):
    """What a sound update has made.

    Attributes:
        snapshot: All that has been learned.
        statistics: Its means, by tag.
        rewards: [N] scaled, by signal name.
    """

    snapshot: Snapshot
    statistics: dict[str, float]
    rewards: dict[str, Floats]


class Updater:
    """Drives an optimizer, and keeps what is not finite from outliving its update."""

    def __init__(self, optimizer: Optimizer[Any], shop: Workshop) -> None:
        """Start with no failures.

        Args:
            optimizer: Already restored.
            shop: What it was built with.
            borrow: Told again and again whether the workers' cores are free.
        """
        self._optimizer, self._shop, self._failures = optimizer, shop, 0

    def weights(self, version: int) -> Weights:
        """Serialise the policy as it stands.

        Args:
            version: What to call it.
        """
        return Weights(version, self._optimizer.policy.dump_weights())

    def update(
        self, before: Snapshot, trajectories: Trajectories, progress: float, audience: Audience
    ) -> Outcome | None:
        """Learn from some steps.

        Args:
            before: The optimizer as it stands.
            trajectories: The steps.
            progress: The step as a fraction of `max_steps`.
            audience: Gets the drafts.

        Returns:
            None if it was rolled back, or given up because the audience has closed.

        Raises:
            CorralError: Too many in a row were not finite.
        """
        optimizer, by_tag = self._optimizer, defaultdict(list)
        prepared = optimizer.prepare(trajectories, progress)
        for minibatch in prepared.minibatches:
            for tag, value in (latest := optimizer.update(minibatch)).items():
                by_tag[tag].append(value)
            if audience.is_closed:
                return None  # Ctrl-C should not wait.
            if audience.wants_draft and _are_finite({**latest, **optimizer.policy.state_dict()}):
                audience.share_draft(self.weights(before.version))

        # Only here, and for a draft, does the host wait for the device.
        means = {tag: torch.stack(values).mean() for tag, values in by_tag.items()}
        statistics = {tag: float(value) for tag, value in {**prepared.statistics, **means}.items()}
        after = Snapshot.take(before.version + 1, optimizer.state(), self._shop)
        culprits = (tag for tag, value in statistics.items() if not math.isfinite(value))
        if culprit := next(culprits, None) or after.first_not_finite():
            self._roll_back(before, culprit)
            return None
        self._failures = 0
        rewards = {name: reward.cpu().numpy() for name, reward in prepared.rewards.items()}
        return Outcome(after, statistics, rewards)

    def _roll_back(self, before: Snapshot, culprit: str) -> None:
        copy_into(self._optimizer.state(), before.tensors)
        self._failures += 1
        name = self._shop.spec.name
        if self._failures >= MAX_FAILURES_IN_A_ROW:
            raise CorralError(
                f"Training of {name!r} diverged: in {self._failures} updates in a row, {culprit} "
                "was NaN or infinite. Its weights from before them are kept. Look for huge "
                "rewards or observations, or lower learning_rate or a signal's strength."
            )
        log.warning("An update of %s was rolled back: %s was NaN or infinite.", name, culprit)


def _are_finite(tensors: Mapping[str, Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors.values())
