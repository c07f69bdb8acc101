"""Shuffling steps into minibatches of whole sequences."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer_service.compute.batch import upload
from trainer_service.core.arrays import Bools, Ints, positions_in_segments
from trainer_service.policy.memory import Sequences

# Sequences that differ in length give minibatches of every shape, and each shape needs a captured
# step of its own. So their steps, and the longest one's length, are rounded up to a few values.
_STEP_COUNTS = 16
_GRID_LENGTHS = 4


class MinibatchIndices(NamedTuple):
    """One minibatch of B steps in Q sequences, as indices into the N steps that were sampled."""

    steps: Tensor  # [B]
    first_steps: Tensor  # [Q] the first step of each sequence
    sequences: Sequences

    @property
    def shape(self) -> tuple[int, int, int]:
        """B, Q, and the length of the sequences' grid."""
        return self.steps.shape[0], self.first_steps.shape[0], self.sequences.max_length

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
        count = max(self.epochs * (available // size), math.ceil(available / size))
        if self.max_steps_per_epoch:
            per_epoch = max(1, self.max_steps_per_epoch // (size * self.sequence_length))
            count = min(count, self.epochs * per_epoch)
        epochs = math.ceil(count * size / available)
        shuffles = [self.rng.permutation(available) for _ in range(epochs)]
        order = np.concatenate(shuffles)[: count * size].reshape(count, size)

        if self.sequence_length == 1:
            cells = torch.arange(size, device=self.device)
            for steps in upload(starts[order], self.device):
                yield MinibatchIndices(steps, steps, Sequences(cells, cells, 1))
        else:
            yield from (self._pad(starts[each], lengths[each]) for each in order)

    def _pad(self, starts: Ints, lengths: Ints) -> MinibatchIndices:
        """Lay out Q sequences, and repeat random steps of them up to the next recurring shape.

        Every step is as likely to be repeated, so a mean over the minibatch needs no mask.
        """
        size = len(starts)
        time = positions_in_segments(lengths)
        max_length = _round_up(lengths.max(), self.sequence_length, _GRID_LENGTHS)
        padded = _round_up(len(time), size * self.sequence_length, _STEP_COUNTS)
        steps = np.repeat(starts, lengths) + time
        grid_indices = time * size + np.repeat(np.arange(size), lengths)
        grid = np.zeros(max_length * size, np.int64)
        grid[grid_indices] = np.arange(len(steps))
        repeated = np.resize(self.rng.permutation(len(steps)), padded - len(steps))
        listed = np.concatenate([np.arange(len(steps)), repeated])
        sequences = Sequences(
            upload(grid_indices[listed], self.device), upload(grid, self.device), max_length
        )
        return MinibatchIndices(
            upload(steps[listed], self.device), upload(starts, self.device), sequences
        )


def _round_up(number: int, most: int, choices: int) -> int:
    """Round up to one of `choices` evenly spaced values, of which `most` is the last."""
    unit = math.ceil(most / choices)
    return min(most, math.ceil(number / unit) * unit)
