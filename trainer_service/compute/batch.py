"""Steps of experience on the learner's device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from trainer_service.core.arrays import Array
from trainer_service.core.fragment import RowKind
from trainer_service.core.trajectories import Trajectories

_MAX_PINNED_BYTES = 256 << 20  # torch never frees pinned memory.


def upload(array: Array, device: torch.device) -> Tensor:
    """Put an array on a device without waiting for the device.

    On the CPU the tensor shares the array's memory, so the array must not change afterwards.
    """
    tensor = torch.from_numpy(array)
    is_cuda = device.type == "cuda"
    if is_cuda and 0 < array.nbytes <= _MAX_PINNED_BYTES:
        tensor = tensor.pin_memory()  # A copy from pinned memory is queued like a kernel.
    # Only CUDA has copied pageable memory by the time that a non-blocking call returns.
    return tensor.to(device, non_blocking=is_cuda)


def scalar(value: float, device: torch.device) -> Tensor:
    """Make a tensor of a hyperparameter. A captured step would treat a float as a constant."""
    return upload(np.array(value, np.float32), device)


@dataclass(frozen=True)
class Rows:
    """A `Fragment`'s R rows on a device. A row's rewards followed the agent's previous action."""

    observations: tuple[Tensor, ...]  # [R, *shape] for each sensor, not normalised
    action_mask: Tensor  # [R, C]
    continuous: Tensor  # [R, K] as sampled
    applied: Tensor  # [R, K] as Unity applied them
    discrete: Tensor  # [R, D]
    log_probs: Tensor  # [R, A]
    memory: Tensor  # [R, M]
    reward: Tensor  # [R]
    group_reward: Tensor  # [R] which under MA-POCA includes the other members' own rewards
    kind: Tensor  # [R] `RowKind`
    members: Tensor | None = None  # [R, G] `Groups.members`, under MA-POCA
    group_is_over: Tensor | None = None  # [R] `Groups.is_over`, under MA-POCA


@dataclass(frozen=True)
class Batch:
    """B steps, as indices into a table of rows. A column is gathered only when it is read.

    Attributes:
        decision: [B] The row with each step's observation and action.
        outcome: [B] The row with each step's reward and next observation.
    """

    rows: Rows
    decision: Tensor
    outcome: Tensor

    @classmethod
    def upload(
        cls,
        trajectories: Trajectories,
        device: torch.device,
        for_unity: Callable[[Tensor], Tensor] = torch.detach,
    ) -> Self:
        """Put all steps of some trajectories on a device.

        Args:
            for_unity: Maps raw continuous actions to those that Unity applied. The default is for
                demonstrations, which already hold the applied actions.
        """
        source = trajectories.rows
        continuous = upload(source.continuous, device)
        rows = Rows(
            observations=tuple(upload(readings, device) for readings in source.observations),
            action_mask=upload(source.action_mask.astype(np.float32), device),
            continuous=continuous,
            applied=for_unity(continuous),
            discrete=upload(source.discrete.astype(np.int64), device),
            log_probs=upload(source.log_probs, device),
            memory=upload(source.memory, device),
            reward=upload(source.reward, device),
            group_reward=upload(source.group_reward, device),
            kind=upload(source.kind, device),
        )
        if trajectories.groups is not None:
            members, others_reward, is_over = (upload(c, device) for c in trajectories.groups)
            group_reward = rows.group_reward + others_reward
            rows = replace(rows, members=members, group_is_over=is_over, group_reward=group_reward)
        decision = trajectories.decision
        outcome = trajectories.outcome
        return cls(rows, upload(decision, device), upload(outcome, device))

    def __len__(self) -> int:
        return len(self.decision)

    def select(self, steps: Tensor) -> Self:
        """Return the steps at some indices into this batch."""
        return type(self)(
            self.rows, self.decision.index_select(0, steps), self.outcome.index_select(0, steps)
        )

    def at_rows(self, rows: Tensor) -> Self:
        """Return a batch of the decisions at some rows. Its outcomes must not be read."""
        return type(self)(self.rows, rows, rows)

    def split(self, size: int) -> list[Self]:
        """Cut the batch, in order, into batches of at most `size` steps."""
        parts = zip(self.decision.split(size), self.outcome.split(size), strict=True)
        return [type(self)(self.rows, *part) for part in parts]

    def observations_at(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Gather the raw observations at some rows, [B, *shape] for each sensor."""
        return tuple(readings.index_select(0, rows) for readings in self.rows.observations)

    def members_at(self, rows: Tensor) -> Tensor:
        """Gather the rows of each given row's group members, padded with -1, [B, G]."""
        assert self.rows.members is not None
        return self.rows.members.index_select(0, rows)

    @property
    def group_size(self) -> int:
        """G, the padded number of members of each group, or 1 without groups."""
        return 1 if self.rows.members is None else self.rows.members.shape[1]

    @property
    def observations(self) -> tuple[Tensor, ...]:
        """The raw observations, [B, *shape] for each sensor."""
        return self.observations_at(self.decision)

    @property
    def action_mask(self) -> Tensor:
        """[B, C] floats, 1 where a choice was allowed."""
        return self.rows.action_mask.index_select(0, self.decision)

    @property
    def actions(self) -> dict[str, Tensor]:
        """The raw actions: `continuous`, [B, K], and `discrete`, [B, D]."""
        return {
            "continuous": self.rows.continuous.index_select(0, self.decision),
            "discrete": self.rows.discrete.index_select(0, self.decision),
        }

    @property
    def applied(self) -> Tensor:
        """[B, K] The continuous actions as Unity applied them, within ±1."""
        return self.rows.applied.index_select(0, self.decision)

    @property
    def behavior_log_probs(self) -> Tensor:
        """[B, A] The actions' log-probabilities under the policy that acted."""
        return self.rows.log_probs.index_select(0, self.decision)

    @property
    def reward(self) -> Tensor:
        """[B] The agent's own reward."""
        return self.rows.reward.index_select(0, self.outcome)

    @property
    def group_reward(self) -> Tensor:
        """[B] The reward of the agent's group."""
        return self.rows.group_reward.index_select(0, self.outcome)

    @property
    def terminated(self) -> Tensor:
        """[B] Whether the step ended its episode in a terminal state, not by a time limit."""
        return self.rows.kind.index_select(0, self.outcome) == RowKind.TERMINATED.value

    @property
    def ended(self) -> Tensor:
        """[B] Whether the step ended its episode, by termination or by truncation."""
        return self.rows.kind.index_select(0, self.outcome) != RowKind.DECISION.value
