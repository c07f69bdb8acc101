"""Steps on the learner's device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from trainer_service.core.arrays import Array
from trainer_service.core.fragment import RowKind
from trainer_service.core.trajectories import Trajectories

_MOST_PINNED_BYTES = 256 << 20  # torch never gives pinned memory back.


def upload(array: Array, device: torch.device) -> Tensor:
    """Put an array on a device without waiting for the device.

    Args:
        array: Shared with the result on the CPU, so it must not change.
        device: The learner's.
    """
    tensor, is_cuda = torch.from_numpy(array), device.type == "cuda"
    if is_cuda and 0 < array.nbytes <= _MOST_PINNED_BYTES:
        tensor = tensor.pin_memory()  # The copy then queues up like a kernel.
    # Only CUDA has copied pageable memory by the time that a non-blocking call returns.
    return tensor.to(device, non_blocking=is_cuda)


def scalar(value: float, device: torch.device) -> Tensor:
    """Put a hyperparameter where a captured step reads it anew each time.

    Args:
        value: Its present one.
        device: The learner's.
    """
    return upload(np.array(value, np.float32), device)


@dataclass(frozen=True)
class Batch:
    """Some steps, as indices into a table of rows. Only what is read gets gathered.

    Attributes:
        row_observations: Raw, [R, *shape] for each sensor.
        columns: The rest of the table, [R, ...] by the names of `Fragment`'s fields.
        decision: [B] The row with each step's observation and action.
        outcome: [B] The row with its reward and next observation.
    """

    row_observations: tuple[Tensor, ...]
    columns: Mapping[str, Tensor]
    decision: Tensor
    outcome: Tensor

    @classmethod
    def upload(
        cls,
        trajectories: Trajectories,
        device: torch.device,
        for_unity: Callable[[Tensor], Tensor] = torch.detach,
    ) -> Self:
        """Put all of an update's steps on a device.

        Args:
            trajectories: The steps.
            device: The learner's.
            for_unity: Turns their continuous actions into what Unity applied, unless they are that.
        """
        rows = trajectories.rows
        columns: dict[str, Array] = {
            "action_mask": rows.action_mask.astype(np.float32),
            "continuous": rows.continuous,
            "discrete": rows.discrete.astype(np.int64),
            "log_probs": rows.log_probs,
            "memory": rows.memory,
            "reward": rows.reward,
            "group_reward": rows.group_reward,
            "kind": rows.kind,
        }
        uploaded = {name: upload(column, device) for name, column in columns.items()}
        return cls(
            tuple(upload(readings, device) for readings in rows.observations),
            uploaded | {"applied": for_unity(uploaded["continuous"])},
            upload(trajectories.decision, device),
            upload(trajectories.outcome, device),
        )

    def with_columns(self, **columns: Tensor) -> Self:
        """Add columns to the table, or replace some.

        Args:
            **columns: [R, ...] each.
        """
        return replace(self, columns={**self.columns, **columns})

    def tables(self) -> dict[str, Tensor]:
        """Name every tensor, for a step that can be captured."""
        sensors = {f"obs_{i}": readings for i, readings in enumerate(self.row_observations)}
        return {**sensors, **self.columns, "decision": self.decision, "outcome": self.outcome}

    @classmethod
    def from_tables(cls, tables: Mapping[str, Tensor]) -> Self:
        """Do the reverse of `tables`.

        Args:
            tables: There may be others among them.
        """
        sensors = tuple(table for name, table in tables.items() if name.startswith("obs_"))
        return cls(sensors, tables, tables["decision"], tables["outcome"])

    def __len__(self) -> int:
        return len(self.decision)

    def select(self, steps: Tensor) -> Self:
        """Narrow the batch.

        Args:
            steps: Indices into it.
        """
        decision, outcome = (
            self.decision.index_select(0, steps),
            self.outcome.index_select(0, steps),
        )
        return type(self)(self.row_observations, self.columns, decision, outcome)

    def at_rows(self, rows: Tensor) -> Self:
        """Make a batch of other decisions, whose outcomes are not to be read.

        Args:
            rows: Indices into the table.
        """
        return replace(self, decision=rows, outcome=rows)

    def split(self, size: int) -> list[Self]:
        """Cut the batch into smaller ones, in order.

        Args:
            size: The most steps in each.
        """
        parts = zip(self.decision.split(size), self.outcome.split(size), strict=True)
        return [type(self)(self.row_observations, self.columns, *part) for part in parts]

    def observations_at(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Gather raw observations, [B, *shape] for each sensor.

        Args:
            rows: Indices into the table.
        """
        return tuple(readings.index_select(0, rows) for readings in self.row_observations)

    @property
    def observations(self) -> tuple[Tensor, ...]:
        """Raw, [B, *shape] for each sensor."""
        return self.observations_at(self.decision)

    @property
    def action_mask(self) -> Tensor:
        """[B, C] floats, 1 where a choice was allowed."""
        return self._at(self.decision, "action_mask")

    @property
    def actions(self) -> dict[str, Tensor]:
        """Raw: `continuous`, [B, K], and `discrete`, [B, D]."""
        return {kind: self._at(self.decision, kind) for kind in ("continuous", "discrete")}

    @property
    def applied(self) -> Tensor:
        """[B, K] The continuous actions as Unity applied them, within ±1."""
        return self._at(self.decision, "applied")

    @property
    def behavior_log_probs(self) -> Tensor:
        """[B, A] under the policy that acted."""
        return self._at(self.decision, "log_probs")

    @property
    def reward(self) -> Tensor:
        """[B] The agent's own."""
        return self._at(self.outcome, "reward")

    @property
    def group_reward(self) -> Tensor:
        """[B] Its group's."""
        return self._at(self.outcome, "group_reward")

    @property
    def terminated(self) -> Tensor:
        """[B] Whether the step ended its episode for good, rather than by a time limit."""
        return self._at(self.outcome, "kind") == RowKind.TERMINATED.value

    @property
    def ended(self) -> Tensor:
        """[B] Whether the step ended its episode in either way."""
        return self._at(self.outcome, "kind") != RowKind.DECISION.value

    def _at(self, rows: Tensor, column: str) -> Tensor:
        return self.columns[column].index_select(0, rows)
