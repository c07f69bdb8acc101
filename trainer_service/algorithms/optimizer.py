"""The interface of a learning algorithm."""

from collections.abc import Iterable, Mapping
from typing import Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from trainer_service.buffers.replay_buffer import ReplayBuffer
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.trajectories import Trajectories
from trainer_service.policy.policy import Policy

Minibatch = TypeVar("Minibatch")

MIN_ROWS_PER_PASS = 256
"""A whole buffer is evaluated this many rows or a minibatch at a time, to need little memory."""


def prefixed(parts: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Join the states of several parts.

    Args:
        parts: By the name that is to go before each of their tensors' names.
    """
    return {f"{part}.{name}": t for part, state in parts.items() for name, t in state.items()}


class PreparedUpdate(NamedTuple, Generic[Minibatch]):
    """One update, ready to run.

    Attributes:
        minibatches: One for each gradient step.
        rewards: [N] scaled, by signal name.
        statistics: Scalars by TensorBoard tag.
        rounds: How many updates ML-Agents would count it as, and follow each with cloning.
    """

    minibatches: Iterable[Minibatch]
    rewards: Mapping[str, Tensor]
    statistics: Mapping[str, Tensor | float]
    rounds: int = 1


class Optimizer(Protocol[Minibatch]):
    """Improves a policy. It owns the critic, the reward signals, the loss and the schedules.

    Nothing that it returns has left the device, so that an update never waits for the host.
    """

    policy: Policy
    replay_buffer: ReplayBuffer | None = None

    def prepare(self, trajectories: Trajectories, progress: float) -> PreparedUpdate[Minibatch]:
        """Work out all that stays fixed during one update.

        Args:
            trajectories: The experience to learn from.
            progress: The step as a fraction of `max_steps`, for the schedules.
        """

    def update(self, minibatch: Minibatch) -> Mapping[str, Tensor]:
        """Take one gradient step.

        Args:
            minibatch: The next one from `prepare`.

        Returns:
            Scalars by TensorBoard tag.
        """

    def update_settings(self, settings: BehaviorSettings) -> None:
        """Take new values for the schedules, from the next `prepare` on.

        Args:
            settings: The behaviour's, in which only the live settings have changed.
        """

    def state(self) -> Mapping[str, Tensor]:
        """Return all that has been learned, by name. Writing to a tensor changes the optimizer."""
