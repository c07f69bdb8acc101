"""Shuffling steps into minibatches of whole sequences."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer_service.compute.batch import upload
from trainer_service.core.arrays import Bools, positions_in_segments
from trainer_service.policy.memory import Sequences


class MinibatchIndices(NamedTuple):
    """One minibatch of B steps in Q sequences, as indices into the N steps that were sampled."""

    steps: Tensor  # [B]
    first_steps: Tensor  # [Q] the first step of each sequence
    sequences: Sequences

    @property
    def shape(self) -> tuple[int, int] | None:
        """(Q, sequence length), or None if the lengths differ: such shapes too seldom recur."""
        count, max_length = self.first_steps.shape[0], self.sequences.max_length
        return (count, max_length) if count * max_length == self.steps.shape[0] else None

    def gather(self, per_step: Tensor) -> Tensor:
        """Select the minibatch's steps: [N, ...] to [B, ...]."""
        return per_step.index_select(0, self.steps)

    def gather_first(self, per_step: Tensor) -> Tensor:
        """Select the first step of each sequence: [N, ...] to [Q, ...]."""
        return per_step.index_select(0, self.first_steps)


@dataclass(frozen=True)
class MinibatchSampler:
    """Cuts trajectories into sequences, and shuffles the sequences into minibatches.

    Attributes:
        batch_size: The steps in a minibatch if all of its sequences have their full length.
        sequence_length: The maximum steps in a sequence, which is 1 without memory.
        rng: Shuffles on the host, so that the order is the same on every device.
        max_steps_per_epoch: Ends an epoch early. 0 means no limit.
    """

    batch_size: int
    sequence_length: int
    epochs: int
    rng: np.random.Generator
    device: torch.device
    max_steps_per_epoch: int = 0

    def sample(self, is_last: Bools) -> Iterator[MinibatchIndices]:
        """Yield as many full minibatches as ML-Agents would, from consecutive shuffles.

        The remainder of one epoch starts the next instead of being skipped, and a single epoch is
        rounded up, so that every step is trained on.

        Args:
            is_last: [N] Whether each step ends its trajectory.
        """
        trajectory_lengths = np.diff(np.flatnonzero(is_last), prepend=-1)
        starts = np.flatnonzero(
            positions_in_segments(trajectory_lengths) % self.sequence_length == 0
        )
        lengths = np.diff(starts, append=len(is_last))

        available = len(starts)
        size = min(max(1, self.batch_size // self.sequence_length), available)  # Q
        count = max(self.epochs * (available // size), -(-available // size))
        if self.max_steps_per_epoch:
            per_epoch = max(1, self.max_steps_per_epoch // (size * self.sequence_length))
            count = min(count, self.epochs * per_epoch)
        shuffles = [self.rng.permutation(available) for _ in range(-(-count * size // available))]
        order = np.concatenate(shuffles)[: count * size]

        starts, lengths = starts[order], lengths[order]
        time = positions_in_segments(lengths)
        steps = np.repeat(starts, lengths) + time
        grid_indices = time * size + np.repeat(np.arange(len(order)) % size, lengths)
        by_minibatch = lengths.reshape(count, size)
        minibatch_sizes = by_minibatch.sum(axis=1).tolist()
        for minibatch_steps, first_steps, minibatch_grid_indices, max_length in zip(
            upload(steps, self.device).split(minibatch_sizes),
            upload(starts, self.device).split(size),
            upload(grid_indices, self.device).split(minibatch_sizes),
            by_minibatch.max(axis=1).tolist(),
            strict=True,
        ):
            yield MinibatchIndices(
                minibatch_steps, first_steps, Sequences(minibatch_grid_indices, max_length)
            )
