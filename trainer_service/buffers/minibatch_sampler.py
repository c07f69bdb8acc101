"""Shuffling steps into minibatches of whole sequences."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer_service.compute.batch import upload
from trainer_service.core.arrays import Bools, positions_in_segments
from trainer_service.policy.memory import Sequences


class MinibatchIndices(NamedTuple):
    """One minibatch, as indices into the steps that were dealt."""

    steps: Tensor  # [B]
    first_steps: Tensor  # [Q] of each sequence
    sequences: Sequences

    @property
    def shape(self) -> tuple[int, int] | None:
        """Its sequences and their length, if they have one. Ragged hands are too seldom alike."""
        count, longest = self.first_steps.shape[0], self.sequences.longest
        return (count, longest) if count * longest == self.steps.shape[0] else None

    def tensors(self) -> dict[str, Tensor]:
        """Name its tensors, for a step that can be captured."""
        return {"steps": self.steps, "first_steps": self.first_steps, "cells": self.sequences.cells}

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "MinibatchIndices":
        """Make a hand of the same shape.

        Args:
            tensors: As from `tensors`.
        """
        sequences = self.sequences._replace(cells=tensors["cells"])
        return MinibatchIndices(tensors["steps"], tensors["first_steps"], sequences)


@dataclass(frozen=True)
class MinibatchSampler:
    """Cuts trajectories into sequences, which without memory are single steps, and deals them.

    Attributes:
        batch_size: The steps in a minibatch if all of its sequences have their full length.
        sequence_length: The most steps in a sequence.
        epochs: How often each step is dealt.
        rng: Shuffles, alike on every device.
        device: Where the indices go.
        most_steps: Ends an epoch early, unless it is 0.
    """

    batch_size: int
    sequence_length: int
    epochs: int
    rng: np.random.Generator
    device: torch.device
    most_steps: int = 0

    def sample(self, is_last: Bools) -> Iterator[MinibatchIndices]:
        """Deal as many whole minibatches as ML-Agents would, from one shuffle after another.

        What an epoch leaves over opens the next instead of being skipped, and a single epoch is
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
        if self.most_steps:
            per_epoch = max(1, self.most_steps // (size * self.sequence_length))
            count = min(count, self.epochs * per_epoch)
        shuffles = [self.rng.permutation(available) for _ in range(-(-count * size // available))]
        dealt = np.concatenate(shuffles)[: count * size]

        starts, lengths = starts[dealt], lengths[dealt]
        time = positions_in_segments(lengths)
        steps = np.repeat(starts, lengths) + time
        cells = time * size + np.repeat(np.arange(len(dealt)) % size, lengths)
        by_hand = lengths.reshape(count, size)
        hand_sizes = by_hand.sum(axis=1).tolist()
        for own_steps, first_steps, own_cells, longest in zip(
            upload(steps, self.device).split(hand_sizes),
            upload(starts, self.device).split(size),
            upload(cells, self.device).split(hand_sizes),
            by_hand.max(axis=1).tolist(),
            strict=True,
        ):
            yield MinibatchIndices(own_steps, first_steps, Sequences(own_cells, longest))
