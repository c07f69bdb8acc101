"""Rollout fragments, which hold many agents' experience as columns, and checks of their values.

A fragment is the unit that workers send and the learner stores. Axes: R rows, K continuous actions,
D discrete branches, A = K + D, C choices over all branches, M memory size.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np

from trainer_service.core.arrays import Array, Bools, Floats, Ints
from trainer_service.core.errors import ProtocolError
from trainer_service.core.specs import ActionSpec, BehaviorSpec

MAX_MAGNITUDE = 1e15
"""The limit for observations and rewards. Losses square them, and float32 overflows at 3e38."""


class RowKind(IntEnum):
    """The type of a row. Every kind but DECISION ends its agent's trajectory and has no action."""

    DECISION = 0
    TERMINATED = 1
    """The episode ended, and no more reward can follow."""
    TRUNCATED = 2
    """A time limit ended the episode, so its last observation still has a value."""
    CUT = 3
    """The agent was reset or lost. The row is empty: its last decision has no outcome."""
    INVALID = 4
    """Like CUT, for an entry with unusable values. The episode may continue."""


class Column(NamedTuple):
    """The element type of a column and the shape of one of its rows."""

    dtype: str
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Fragment:
    """Rows of one behaviour, in time order.

    A row is one entry from Unity: an observation, the reward since that agent's previous row, and
    the action chosen. The outcome of an action is therefore in its agent's next row, which may
    arrive in a later fragment.
    """

    observations: tuple[Array, ...]  # [R, *shape] for each sensor
    action_mask: Bools  # [R, C] true where a choice is allowed
    continuous: Floats  # [R, K] as sampled, before Unity's clipping and scaling
    discrete: Ints  # [R, D]
    log_probs: Floats  # [R, A] under the policy that acted
    memory: Floats  # [R, M] the recurrent state that the policy acted from
    policy_version: Ints  # [R] of the policy that acted
    reward: Floats  # [R]
    group_reward: Floats  # [R]
    kind: Ints  # [R] RowKind
    player: Ints  # [R] run-wide number
    agent: Ints  # [R] Unity's id, unique within a player
    team: Ints  # [R]
    group: Ints  # [R] 0 for none
    tick: Ints  # [R] how many messages the player had sent

    def __len__(self) -> int:
        return len(self.kind)

    @property
    def decisions(self) -> int:
        """The number of DECISION rows."""
        return int(np.count_nonzero(self.kind == RowKind.DECISION))

    @staticmethod
    def layout(spec: BehaviorSpec, memory_size: int = 0) -> dict[str, Column]:
        """Return the dtype and row shape of each column, keyed as in `columns`."""
        actions = spec.actions
        sensors = {
            f"obs_{index}": Column(sensor.dtype, sensor.shape)
            for index, sensor in enumerate(spec.observations)
        }
        return {
            **sensors,
            "action_mask": Column("?", (actions.choices,)),
            "continuous": Column("<f4", (actions.continuous_size,)),
            "discrete": Column("<i4", (actions.branches,)),
            "log_probs": Column("<f4", (actions.continuous_size + actions.branches,)),
            "memory": Column("<f4", (memory_size,)),
            "kind": Column("u1"),
            "tick": Column("<i8"),
            "reward": Column("<f4"),
            "group_reward": Column("<f4"),
            "policy_version": Column("<i4"),
            "player": Column("<i4"),
            "agent": Column("<i4"),
            "team": Column("<i4"),
            "group": Column("<i4"),
        }

    @classmethod
    def zeros(cls, rows: int, spec: BehaviorSpec, memory_size: int = 0) -> Self:
        columns = {
            name: np.zeros((rows, *column.shape), column.dtype)
            for name, column in cls.layout(spec, memory_size).items()
        }
        return cls.from_columns(columns)

    def columns(self) -> dict[str, Array]:
        """Return every array by name, with sensor i as `obs_i`."""
        sensors = {f"obs_{i}": readings for i, readings in enumerate(self.observations)}
        return sensors | {name: getattr(self, name) for name in _SINGLE_COLUMNS}

    @classmethod
    def from_columns(cls, columns: Mapping[str, Array]) -> Self:
        """Build a fragment from arrays keyed as in `columns`."""
        sensors = range(len(columns) - len(_SINGLE_COLUMNS))
        return cls(
            tuple(columns[f"obs_{i}"] for i in sensors),
            **{name: columns[name] for name in _SINGLE_COLUMNS},
        )

    def select(self, rows: Ints) -> Self:
        """Copy the rows at the given indices."""
        return self.from_columns({name: array[rows] for name, array in self.columns().items()})


_SINGLE_COLUMNS = tuple(field.name for field in fields(Fragment) if field.name != "observations")


class FragmentBuilder:
    """Joins fragments as they arrive. Unlike concatenation, this never holds a row twice.

    Attributes:
        capacity: The rows that fit before the columns must move. Unwritten rows take no memory.
    """

    def __init__(self, capacity: int = 0) -> None:
        self.capacity = capacity
        self._rows = 0
        self._columns: dict[str, Array] = {}

    def append(self, fragment: Fragment) -> None:
        start = self._rows
        self._rows += len(fragment)
        if self._rows > self.capacity:
            self.capacity = 2 * self._rows
        for name, part in fragment.columns().items():
            column = self._columns.get(name, part[:0])
            if start == 0 or len(column) < self.capacity:
                self._columns[name] = np.empty((self.capacity, *part.shape[1:]), part.dtype)
                self._columns[name][:start] = column[:start]
            self._columns[name][start : self._rows] = part

    def build(self) -> Fragment:
        """Return the rows so far, without copying them. Something must have been appended."""
        filled = {name: column[: self._rows] for name, column in self._columns.items()}
        return Fragment.from_columns(filled)


def is_usable(values: Array) -> Bools:
    """Mask the observations or rewards that are not NaN, and are within `MAX_MAGNITUDE`."""
    return np.abs(values) < MAX_MAGNITUDE


def are_usable(values: Array) -> bool:
    """Return `is_usable(values).all()`, computed faster."""
    return values.dtype == np.uint8 or bool(np.abs(values).max(initial=0) < MAX_MAGNITUDE)


def has_allowed_action(action_mask: Bools, actions: ActionSpec) -> Bools:
    """Return whether each branch has an allowed choice, [R, D], from an action mask, [R, C].

    No branch may be empty.
    """
    starts = list(accumulate(actions.branch_sizes, initial=0))[:-1]
    if not starts:
        return action_mask  # Without branches, both shapes are [R, 0].
    allowed: Bools = np.logical_or.reduceat(action_mask, starts, axis=1)
    return allowed


def check_fragment(fragment: Fragment, spec: BehaviorSpec) -> None:
    """Reject values that a correct worker never sends, before they can corrupt an update.

    The columns must already have the right shapes.

    Raises:
        ProtocolError: A column holds an impossible value.
    """
    if problem := _find_impossible_value(fragment, spec):
        raise ProtocolError(f"A fragment of {spec.name!r} holds {problem}.")


def _find_impossible_value(fragment: Fragment, spec: BehaviorSpec) -> str | None:
    measured = (*fragment.observations, fragment.reward, fragment.group_reward)
    if not all(map(are_usable, measured)):
        return "an unusable observation or reward"
    computed = (fragment.continuous, fragment.log_probs, fragment.memory)
    if not all(np.isfinite(column).all() for column in computed):
        return "a policy's output that is not finite"
    if fragment.kind.max(initial=0) > max(RowKind):
        return "a row of an unknown kind"
    if fragment.action_mask.view("u1").max(initial=0) > 1:
        return "an action mask that is not 0 or 1"
    choices = fragment.discrete
    if ((choices < 0) | (choices >= spec.actions.branch_sizes)).any():
        return "a discrete action outside its branch"
    return None
