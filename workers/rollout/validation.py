"""Marking entries that cannot be trained on, before the policy or the learner see them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trainer_service.core.arrays import Array, Bools, Ints
from trainer_service.core.fragment import RowKind, are_usable, has_allowed_action, is_usable
from trainer_service.core.output.logs import Throttle
from trainer_service.core.protocol import Notice
from trainer_service.core.simulation import AgentSteps
from trainer_service.core.specs import ActionSpec


class Fault(NamedTuple):
    """One kind of unusable value in a brain's entries.

    Attributes:
        description: Of the first case, in words that follow "An agent".
        invalid_rows: The rows that cannot be trained on. A harmless fault has none.
    """

    description: str
    invalid_rows: Ints


class ObservationValidator:
    """Checks entries for unusable values and fully masked branches, with rate-limited warnings."""

    def __init__(self, notify: Callable[[Notice], None]) -> None:
        self._notify = notify
        self._throttle = Throttle()
        self._count = 0

    def __call__(self, entries: AgentSteps) -> AgentSteps:
        """Return the same entries if all are valid, or else a repaired copy.

        In the copy, a faulty row's kind is `INVALID`, and zeros replace its unusable values.
        """
        faults = list(find_faults(entries))
        if not faults:
            return entries
        is_faulty = np.zeros(len(entries), bool)
        for fault in faults:
            is_faulty[fault.invalid_rows] = True
        self._count += int(is_faulty.sum())
        if self._throttle.is_due():
            self._warn(entries.spec.name, faults)
        return replace(
            entries,
            kind=np.where(is_faulty, RowKind.INVALID, entries.kind),
            observations=tuple(map(_zero_unusable, entries.observations)),
            reward=_zero_unusable(entries.reward),
            group_reward=_zero_unusable(entries.group_reward),
        )

    def _warn(self, behavior: str, faults: Sequence[Fault]) -> None:
        harmful = [fault for fault in faults if len(fault.invalid_rows)]
        if harmful:
            description = harmful[0].description
            outcome = (
                "Such a step gets a neutral action and is not trained on "
                f"({self._count:,} so far in this worker)."
            )
        else:
            description = faults[0].description
            outcome = "That was at the end of its episode, so the step is trained on all the same."
        self._notify(Notice(f"An agent of {behavior!r} {description}. {outcome}", is_warning=True))


def _zero_unusable(values: Array) -> Array:
    return np.where(is_usable(values), values, 0)


def first_allowed_actions(action_mask: Bools, actions: ActionSpec) -> Ints:
    """Pick each branch's first allowed choice, or 0 if none is allowed: [R, C] to [R, D]."""
    branches = np.split(action_mask, np.cumsum(actions.branch_sizes, dtype=int), axis=1)[:-1]
    firsts = np.array([branch.argmax(axis=1) for branch in branches], np.int32)
    return firsts.reshape(actions.branches, len(action_mask)).T


def find_faults(entries: AgentSteps) -> Iterator[Fault]:
    for sensor, readings in zip(entries.spec.observations, entries.observations, strict=True):
        if not are_usable(readings):
            places = np.argwhere(~is_usable(readings))
            first = tuple(places[0])
            index = ", ".join(map(str, first[1:]))
            text = f"observed {readings[first]:g} at index {index} of the sensor {sensor.name!r}"
            rows = places[:, 0]
            # No action and no reward follows a terminal observation, so zeros can stand for it.
            yield Fault(text, rows[entries.kind[rows] != RowKind.TERMINATED])
    for name, rewards in (("reward", entries.reward), ("group reward", entries.group_reward)):
        if not are_usable(rewards):
            rows = np.flatnonzero(~is_usable(rewards))
            yield Fault(f"got a {name} of {rewards[rows[0]]:g}", rows)
    if entries.spec.actions.branches and not entries.action_mask.all():
        is_stuck = ~has_allowed_action(entries.action_mask, entries.spec.actions)
        is_stuck[entries.kind != RowKind.DECISION] = False  # An ending's mask means nothing.
        if is_stuck.any():
            rows, branches = np.nonzero(is_stuck)
            yield Fault(f"had every action of branch {branches[0]} masked", rows)
