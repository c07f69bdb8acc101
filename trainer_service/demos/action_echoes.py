"""Finding the observations of a recording that mostly repeat the previous action.

People act smoothly, so a clone that sees its last action, such as the steering wheel's angle, fits
the recording best by repeating it. It then never starts to turn (arXiv 2010.14876).
"""

import numpy as np

from trainer_service.core.arrays import Array, Bools
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.trajectories import Trajectories

_MIN_CORRELATION = 0.8
_MAX_STEPS = 5000


def find_action_echoes(spec: BehaviorSpec, steps: Trajectories) -> list[Bools | None]:
    """Mask the entries of each flat sensor that tell more of the last action than of the next."""
    rows = steps.rows
    continuing = np.flatnonzero(~steps.is_last)
    sample = continuing[:: 1 + len(continuing) // _MAX_STEPS]
    if len(sample) < 2:
        return [None] * len(spec.observations)
    now = steps.outcome[sample]

    def actions_at(at: Array) -> Array:
        choices = [rows.discrete[at, branch] == c for branch, c in spec.actions.choice_places]
        return _standardized(np.column_stack([rows.continuous[at], *choices]))

    previous_actions = actions_at(steps.decision[sample])
    next_actions = actions_at(now)
    masks: list[Bools | None] = []
    for sensor, readings in zip(spec.observations, rows.observations, strict=True):
        is_echo = np.zeros(0, bool)
        if sensor.is_flat:
            entries = _standardized(readings[now].reshape(len(now), sensor.size))
            with_previous = np.abs(entries.T @ previous_actions).max(axis=1) / len(now)
            with_next = np.abs(entries.T @ next_actions).max(axis=1) / len(now)
            is_echo = with_previous > np.maximum(with_next, _MIN_CORRELATION)
        masks.append(is_echo if is_echo.any() else None)
    return masks


def _standardized(columns: Array) -> Array:
    centred: Array = columns - columns.mean(axis=0, dtype=float)
    centred /= centred.std(axis=0).clip(min=1e-9)
    return centred
