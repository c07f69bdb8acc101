"""Which values are fit to be trained on."""

from itertools import accumulate

import numpy as np

from trainer_service.core.arrays import Array, Bools
from trainer_service.core.errors import ProtocolError
from trainer_service.core.fragment import Fragment, RowKind
from trainer_service.core.specs import ActionSpec, BehaviorSpec

MAX_MAGNITUDE = 1e15
"""For observations and rewards. Variances and losses square them, and float32 ends at 3e38."""


def is_usable(values: Array) -> Bools:
    """Say of each value whether it is a number of a usable size, which NaN is not.

    Args:
        values: Observations or rewards.
    """
    return np.abs(values) < MAX_MAGNITUDE


def are_usable(values: Array) -> bool:
    """Say whether all values are, in less time than `is_usable` takes.

    Args:
        values: Observations or rewards.
    """
    return values.dtype == np.uint8 or bool(np.abs(values).max(initial=0) < MAX_MAGNITUDE)


def has_choice(action_mask: Bools, actions: ActionSpec) -> Bools:
    """Say of each branch whether any of its choices is allowed, [R, D].

    Args:
        action_mask: [R, C].
        actions: Gives the branches, none of which is empty.
    """
    starts = list(accumulate(actions.branch_sizes, initial=0))[:-1]
    allowed: Bools = np.logical_or.reduceat(action_mask, starts, axis=1) if starts else action_mask
    return allowed


def check_fragment(fragment: Fragment, spec: BehaviorSpec) -> None:
    """Refuse rows that no sound worker would send, before they can spoil everybody's update.

    Args:
        fragment: With columns of the right shapes.
        spec: Its behaviour.

    Raises:
        ProtocolError: A column holds an impossible value.
    """
    measured = (*fragment.observations, fragment.reward, fragment.group_reward)
    computed = (fragment.continuous, fragment.log_probs, fragment.memory)
    choices = fragment.discrete
    faults = {
        "an unusable observation or reward": not all(map(are_usable, measured)),
        "a policy's output that is not finite": not all(np.isfinite(c).all() for c in computed),
        "a row of an unknown kind": fragment.kind.max(initial=0) > max(RowKind),
        "an action mask that is not 0 or 1": fragment.action_mask.view("u1").max(initial=0) > 1,
        "a discrete action outside its branch": (
            (choices < 0) | (choices >= spec.actions.branch_sizes)
        ).any(),
    }
    for fault, is_found in faults.items():
        if is_found:
            raise ProtocolError(f"A fragment of {spec.name!r} holds {fault}.")
