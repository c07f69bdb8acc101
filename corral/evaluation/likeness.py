"""Comparing a model's actions with a recording's, for `corral evaluate --like`."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainer_service.core.simulation import Actions
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.trajectories import Trajectories
from trainer_service.demos.loading import load_demonstrations
from workers.evaluation.action_tally import ActionTally
from workers.rollout.unity_model import UnityModel

_ROWS_PER_PASS = 256


class Likeness(NamedTuple):
    """A recording's figures, and how a model acts when it is shown what was recorded.

    Attributes:
        recording: The figures of `ActionTally`.
        differences: For each continuous action, the mean distance from the recorded action. For
            each branch, the share of the decisions with another choice.
    """

    recording: dict[str, float]
    differences: dict[str, float]


def compare_with_recording(model: UnityModel, spec: BehaviorSpec, path: Path) -> Likeness:
    """Raise `CorralError` if the recording cannot be read, or is of other sensors or actions."""
    steps = load_demonstrations(spec, path, with_masks=True)
    recorded = Actions(steps.rows.continuous[steps.decision], steps.rows.discrete[steps.decision])
    tally = ActionTally(spec.actions)
    tally.add(steps.episode.tolist(), recorded)
    chosen = _replay(model, steps)
    distances = np.abs(chosen.continuous - recorded.continuous).mean(axis=0)
    mismatches = (chosen.discrete != recorded.discrete).mean(axis=0)
    differences = {f"action {index}": float(each) for index, each in enumerate(distances)}
    differences |= {f"branch {index}": float(each) for index, each in enumerate(mismatches)}
    return Likeness(tally.figures(), differences)


def _replay(model: UnityModel, steps: Trajectories) -> Actions:
    """Return the model's action at each recorded step. A model with memory takes one at a time."""
    rows = steps.rows
    size = 1 if model.memory_size else _ROWS_PER_PASS
    is_first = np.diff(steps.episode, prepend=-1) != 0
    parts = []
    for start in range(0, len(steps), size):
        at = steps.decision[start : start + size]
        if is_first[start] or not model.memory_size:
            memory = np.zeros((len(at), model.memory_size), np.float32)
        observations = [readings[at] for readings in rows.observations]
        actions, memory = model.act(observations, rows.action_mask[at], memory)
        parts.append(actions)
    return Actions(*map(np.concatenate, zip(*parts, strict=True)))
