"""Marking entries that cannot be trained on, before the policy or the learner see them."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from trainer_service.core.arrays import Bools, Ints
from trainer_service.core.fragment import RowKind, are_usable, has_allowed_action, is_usable
from trainer_service.core.output.logs import Throttle
from trainer_service.core.protocol import Notice
from trainer_service.core.simulation import AgentSteps
from trainer_service.core.specs import ActionSpec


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
        if not (faults := list(find_faults(entries))):
            return entries
        is_faulty = np.isin(np.arange(len(entries)), np.concatenate([rows for _, rows in faults]))
        self._count += int(is_faulty.sum())
        if self._throttle.is_due():
            description, rows = next((fault for fault in faults if len(fault[1])), faults[0])
            outcome = "That was at the end of its episode, so the step is trained on all the same."
            if len(rows):
                outcome = (
                    "Such a step gets a neutral action and is not trained on "
                    f"({self._count:,} so far in this worker)."
                )
            text = f"An agent of {entries.spec.name!r} {description}. {outcome}"
            self._notify(Notice(text, is_warning=True))
        return replace(
            entries,
            kind=np.where(is_faulty, RowKind.INVALID, entries.kind),
            observations=tuple(np.where(is_usable(r), r, 0) for r in entries.observations),
            reward=np.where(is_usable(entries.reward), entries.reward, 0),
            group_reward=np.where(is_usable(entries.group_reward), entries.group_reward, 0),
        )


def first_allowed_actions(action_mask: Bools, actions: ActionSpec) -> Ints:
    """Pick each branch's first allowed choice, or 0 if none is allowed: [R, C] to [R, D]."""
    branches = np.split(action_mask, np.cumsum(actions.branch_sizes, dtype=int), axis=1)[:-1]
    firsts = np.array([branch.argmax(axis=1) for branch in branches], np.int32)
    return firsts.reshape(actions.branches, len(action_mask)).T


def find_faults(entries: AgentSteps) -> Iterator[tuple[str, Ints]]:
    """For each kind of fault, yield a description of its first case and the invalid rows."""
    for sensor, readings in zip(entries.spec.observations, entries.observations, strict=True):
        if not are_usable(readings):
            places = np.argwhere(~is_usable(readings))
            first = tuple(places[0])
            index = ", ".join(map(str, first[1:]))
            text = f"observed {readings[first]:g} at index {index} of the sensor {sensor.name!r}"
            rows = places[:, 0]
            # No action and no reward follows a terminal observation, so zeros can stand for it.
            yield text, rows[entries.kind[rows] != RowKind.TERMINATED]
    for name, rewards in (("reward", entries.reward), ("group reward", entries.group_reward)):
        if not are_usable(rewards):
            rows = np.flatnonzero(~is_usable(rewards))
            yield f"got a {name} of {rewards[rows[0]]:g}", rows
    if entries.spec.actions.branches and not entries.action_mask.all():
        is_stuck = ~has_allowed_action(entries.action_mask, entries.spec.actions)
        is_stuck[entries.kind != RowKind.DECISION] = False  # An ending's mask means nothing.
        if is_stuck.any():
            rows, branches = np.nonzero(is_stuck)
            yield f"had every action of branch {branches[0]} masked", rows
