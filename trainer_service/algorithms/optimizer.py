"""The interface of a learning algorithm, and the helpers that all algorithms use."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from trainer_service.buffers.replay_buffer import ReplayBuffer
from trainer_service.compute.workshop import Workshop
from trainer_service.config.algorithms import Hyperparameters
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.trajectories import Trajectories
from trainer_service.policy.policy import Policy

Minibatch = TypeVar("Minibatch")

MIN_LEARNING_RATE = 1e-10  # where ML-Agents' linear schedule ends
_DECAY_STEPS = 100_000
_COOLDOWN_SHARE = 0.2
_CPU_ROWS_PER_PASS = 256  # so that a pass stays in the cache
_GPU_VECTOR_ROWS_PER_PASS = 16_384  # 32 MiB for a layer of 512 units
_GPU_MINIBATCHES_PER_PASS = 4  # A pass keeps no activations, so it needs no more than a step does.


class PreparedUpdate(NamedTuple, Generic[Minibatch]):
    """One update, ready to run.

    Attributes:
        minibatches: One for each gradient step.
        rewards: [N] The new steps' rewards times the signal's strength, by signal name.
        statistics: Scalars by TensorBoard tag.
        rounds: How many updates ML-Agents would count. Behavioural cloning runs once for each.
        measure_change: Returns more scalars after the last gradient step, so that no step pays.
    """

    minibatches: Iterable[Minibatch]
    rewards: Mapping[str, Tensor]
    statistics: Mapping[str, Tensor | float]
    rounds: int = 1
    measure_change: Callable[[], Mapping[str, Tensor]] = dict


class Optimizer(Protocol[Minibatch]):
    """Trains a policy, and owns the critic, the reward signals, the loss and the schedules.

    An update is one call of `prepare`, and then a call of `update` for each minibatch. All returned
    tensors are still on the device, so that the host never waits for the device during an update.
    """

    policy: Policy
    replay_buffer: ReplayBuffer | None = None

    def prepare(self, trajectories: Trajectories, progress: float) -> PreparedUpdate[Minibatch]:
        """Compute everything that stays fixed during one update, such as the advantages.

        Args:
            progress: The step as a fraction of `max_steps`, for the schedules.
        """

    def update(self, minibatch: Minibatch) -> Mapping[str, Tensor]:
        """Take one gradient step, and return scalars by TensorBoard tag."""

    def update_settings(self, settings: BehaviorSettings) -> None:
        """Use new values of the live settings, from the next `prepare` on."""

    def state(self) -> Mapping[str, Tensor]:
        """Return all learned tensors by name. Writing to a tensor changes the optimizer."""


def rows_per_pass(settings: BehaviorSettings, shop: Workshop) -> int:
    """Return how many of a buffer's rows a network evaluates at once, outside gradient steps.

    A GPU takes as many as is safe for its memory, since it waits for each operator's launch.
    """
    batch_size = settings.hyperparameters.batch_size
    rows = max(batch_size, _CPU_ROWS_PER_PASS)
    if shop.device.type == "cpu":
        return rows
    has_only_vectors = all(each.is_flat and not each.is_goal for each in shop.spec.observations)
    if has_only_vectors and settings.trainer_type != "poca":  # POCA's rows hold whole groups.
        return max(rows, _GPU_VECTOR_ROWS_PER_PASS)
    return max(rows, _GPU_MINIBATCHES_PER_PASS * batch_size)


def prefixed(states: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Merge state dictionaries, given by prefix, into one with keys `prefix.name`."""
    return {f"{prefix}.{name}": t for prefix, state in states.items() for name, t in state.items()}


def scheduled(schedule: str, start: float, end: float, progress: float, max_steps: int) -> float:
    """Return a hyperparameter's value at a fraction of `max_steps`. Past 1, it stays as at 1.

    `linear` goes from `start` to `end`. `inverse_sqrt` falls with the step alone, so that a run
    is good whenever it is stopped, and only cools down to `end` in the last part of `max_steps`.
    """
    progress = min(progress, 1.0)
    if schedule == "constant":
        return start
    if schedule == "linear":
        return start + (end - start) * progress
    decay = 1 / math.sqrt(1 + progress * max_steps / _DECAY_STEPS)
    cooldown = min(1.0, (1 - progress) / _COOLDOWN_SHARE)
    return end + (start - end) * decay * cooldown


def scheduled_learning_rate(config: Hyperparameters, progress: float, max_steps: int) -> float:
    schedule = config.learning_rate_schedule
    return scheduled(schedule, config.learning_rate, MIN_LEARNING_RATE, progress, max_steps)
