"""Whether a behaviour's actions have any effect on its observations or rewards."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer_service.core.arrays import Array, Ints
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.trajectories import Trajectories
from trainer_service.diagnostics.experience import one_hot_choices

_STEPS = 2048  # sampled in all, before the test is made
_STEPS_PER_UPDATE = 256
_FEATURES_PER_SENSOR = 64
_FEATURES = 128  # of all sensors together
_ACTIONS = 64  # of each kind, continuous and discrete
_POOLED_ENTRIES = 4096  # A larger sensor is thinned first, since summing copies it as floats.
_SIGNIFICANT = 5.0  # standard errors, since thousands of pairs are tested


class _Sample(NamedTuple):
    """The arguments of `actions_have_effect`, for some steps of one update."""

    before: Array
    actions: Array
    after: Array
    reward: Array


class ActionEffectProbe:
    """Samples the first updates, in which actions are mostly random, and tests the sample once.

    Attributes:
        has_effect: None until enough steps have been sampled.
    """

    def __init__(self, spec: BehaviorSpec, rng: np.random.Generator) -> None:
        self._spec = spec
        self._rng = rng
        self._samples: list[_Sample] = []
        self.has_effect: bool | None = None

    def add(self, trajectories: Trajectories) -> None:
        if self.has_effect is not None:
            return
        rows = trajectories.rows
        count = min(len(trajectories), _STEPS_PER_UPDATE)
        steps = self._rng.choice(len(trajectories), count, replace=False)
        decision = trajectories.decision[steps]
        outcome = trajectories.outcome[steps]
        continuous = rows.continuous[decision]
        choices = one_hot_choices(self._spec, rows.discrete[decision])
        sample = _Sample(
            before=_features(rows.observations, decision),
            actions=np.hstack([continuous[:, :_ACTIONS], choices[:, :_ACTIONS]]),
            after=_features(rows.observations, outcome),
            reward=rows.reward[outcome] + rows.group_reward[outcome],
        )
        self._samples.append(sample)
        if sum(len(part.reward) for part in self._samples) >= _STEPS:
            columns = zip(*self._samples, strict=True)
            joined = [np.concatenate(column, dtype=float) for column in columns]
            self.has_effect = actions_have_effect(*joined)
            self._samples = []


def actions_have_effect(before: Array, actions: Array, after: Array, reward: Array) -> bool:
    """Test whether any action correlates with any outcome, beyond what the observation explains.

    Args:
        before: [N, F] The observations' features.
        actions: [N, any].
        after: [N, F] The next observations' features.
        reward: [N].
    """
    state = _standardized(before)
    known = np.c_[np.ones(len(state)), state]
    projection = np.linalg.pinv(known.T @ known, hermitian=True) @ known.T

    def unexplained(values: Array) -> Array:
        """Return what a linear fit on the observation leaves of the values."""
        scaled = _standardized(values)
        residual: Array = scaled - known @ (projection @ scaled)
        return np.where(residual.std(axis=0) > 1e-4, residual, 0.0)  # The rest is rounding error.

    # Which action earns a reward may depend on the observation, so the products count too.
    outcomes = np.c_[unexplained(after - before), unexplained(reward[:, None]) * known]
    chosen = unexplained(actions)
    errors = np.sqrt((chosen**2).T @ outcomes**2)
    return bool((np.abs(chosen.T @ outcomes) > _SIGNIFICANT * errors).any())


def _features(observations: Sequence[Array], rows: Ints) -> Array:
    """Reduce all sensors' readings at some rows to [rows, features]."""
    return np.hstack([_pool(readings[rows]) for readings in observations])[:, :_FEATURES]


def _pool(readings: Array) -> Array:
    """Sum neighbouring entries of a large sensor: [R, *shape] to [R, features]."""
    entries = readings.reshape(len(readings), readings[0].size)
    if entries.shape[1] <= _FEATURES_PER_SENSOR:
        return entries.astype(float)
    entries = entries[:, :: max(1, entries.shape[1] // _POOLED_ENTRIES)]
    starts = np.arange(_FEATURES_PER_SENSOR) * entries.shape[1] // _FEATURES_PER_SENSOR
    return np.add.reduceat(entries, starts, axis=1, dtype=float)


def _standardized(values: Array) -> Array:
    centred: Array = values - values.mean(axis=0)
    centred /= centred.std(axis=0).clip(min=1e-12)
    return centred
