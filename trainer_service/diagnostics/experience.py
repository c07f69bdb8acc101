"""Statistics of the sensors, actions and rewards that a behaviour trains on."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from trainer_service.core.arrays import Array, Bools, Ints
from trainer_service.core.fragment import RowKind
from trainer_service.core.specs import CONTINUOUS_RAW_LIMIT, BehaviorSpec, ObservationSpec
from trainer_service.core.stats.run_stats import (
    MAX_TABLE_ROWS,
    ActionStats,
    BranchStats,
    SensorStats,
)
from trainer_service.core.trajectories import Trajectories
from trainer_service.diagnostics.moments import MEMORY_STEPS, Moments

_SAMPLED_STEPS = 256  # of each update
_SAMPLED_VALUES = 1 << 15  # of each sensor in each update
_BYTES_PER_PASS = 8 << 20
_SATURATED = 0.99  # A continuous action of this size counts as being at its limit.
_STACKED = re.compile(r"StackingSensor_size([1-9]\d{0,3})_")


class Outcomes(NamedTuple):
    """How often steps have ended an episode or been rewarded.

    Attributes:
        steps: The steps that were counted. Checkpoints of older versions have counted none.
        terminated: The episodes that the scene ended.
        truncated: The episodes that Max Step ended.
        feedback_share: The share of the latest steps that ended an episode, or whose reward was
            positive or unlike the usual reward. A fixed cost for each step tells the agent nothing.
    """

    steps: float = 0
    terminated: float = 0
    truncated: float = 0
    feedback_share: float = 0

    def extended_by(self, kind: Ints, reward: Array) -> "Outcomes":
        """Add N steps, given the `RowKind` and the reward of each step's outcome."""
        is_unusual = ~np.isclose(reward, np.median(reward), rtol=1e-3, atol=0)
        share = float(np.mean(is_unusual | (reward > 0) | (kind != RowKind.DECISION)))
        steps = self.steps + len(kind)
        weight = _weight_of_newest(len(kind), steps)
        return Outcomes(
            steps,
            self.terminated + np.count_nonzero(kind == RowKind.TERMINATED),
            self.truncated + np.count_nonzero(kind == RowKind.TRUNCATED),
            self.feedback_share + weight * (share - self.feedback_share),
        )


@dataclass(frozen=True)
class Experience:
    """What a behaviour has seen and done, over all resumes.

    Attributes:
        steps: The steps that were measured. Sensors and actions are sampled from each update.
        agents: The agents that had an unfinished episode, at the last update that had any.
        sensors: Moments of each sensor's flattened entries, with 8-bit pixels from 0 to 255.
        continuous: Moments of 2K values: the K actions as Unity applies them, and then whether
            each action is saturated.
        choices: Moments of 2C values: whether each of the C choices is taken, and then whether
            each choice is masked.
        reward: Moments of one value: a step's own reward plus its group's.
        changes: For each continuous action, its mean change from one decision to the next. Then,
            for each branch, how often the choice changes. Empty until that has been measured.
    """

    spec: BehaviorSpec
    steps: int
    agents: int
    sensors: tuple[Moments, ...]
    continuous: Moments
    choices: Moments
    reward: Moments
    outcomes: Outcomes
    changes: tuple[float, ...] = ()

    @classmethod
    def from_arrays(cls, spec: BehaviorSpec, arrays: Mapping[str, Array]) -> "Experience | None":
        """Undo `to_arrays`. Other arrays are ignored."""
        if "counts" not in arrays:
            return None
        steps, agents = arrays["counts"].tolist()
        return cls(
            spec=spec,
            steps=steps,
            agents=agents,
            sensors=tuple(Moments(*arrays[f"sensor.{i}"]) for i in range(len(spec.observations))),
            continuous=Moments(*arrays["continuous"]),
            choices=Moments(*arrays["choices"]),
            reward=Moments(*arrays["reward"]),
            outcomes=Outcomes(*map(float, arrays.get("outcomes", ()))),
            changes=tuple(map(float, arrays.get("changes", ()))),
        )

    def to_arrays(self) -> dict[str, Array]:
        sensors = {f"sensor.{index}": np.array(each) for index, each in enumerate(self.sensors)}
        return {
            **sensors,
            "continuous": np.array(self.continuous),
            "choices": np.array(self.choices),
            "reward": np.array(self.reward),
            "outcomes": np.array(self.outcomes, float),
            "changes": np.array(self.changes, float),
            "counts": np.array([self.steps, self.agents], np.int64),
        }

    @property
    def has_reward(self) -> bool:
        return bool(self.reward.low[0] or self.reward.high[0])

    @property
    def feedback_interval(self) -> float:
        """The mean number of an agent's decisions between the steps of `feedback_share`."""
        steps = self.outcomes.steps
        share = self.outcomes.feedback_share
        # A longer interval cannot have been observed.
        longest = min(steps / max(1, self.agents), MEMORY_STEPS)
        return min(1 / share, longest) if share else longest

    @property
    def always_masked(self) -> list[Bools]:
        """For each branch, mask the choices that have never been allowed."""
        _, least_masked = np.split(self.choices.low, 2)
        bounds = pairwise(accumulate(self.spec.actions.branch_sizes, initial=0))
        return [least_masked[start:end] == 1 for start, end in bounds]

    @cached_property
    def sensor_table(self) -> list[SensorStats]:
        table = []
        for name, sensor, moments in self.named_sensors():
            unit = 1 / 255 if sensor.is_8_bit else 1
            low = unit * float(moments.low.min())
            high = unit * float(moments.high.max())
            mean = unit * float(moments.mean.mean())
            deviation = unit * float(np.sqrt(moments.variance.mean()))
            table.append(SensorStats(name, low, high, mean, deviation))
        return table

    @cached_property
    def action_table(self) -> list[ActionStats]:
        size = self.spec.actions.continuous_size
        low, high, mean, variance = self.continuous
        table = []
        for index in range(min(size, MAX_TABLE_ROWS)):
            deviation = np.sqrt(variance[index])
            saturated_share = mean[size + index]
            figures = [low[index], high[index], mean[index], deviation, saturated_share]
            action = ActionStats(*map(float, figures))
            table.append(replace(action, change=self._change(index)))
        return table

    @cached_property
    def branch_table(self) -> list[BranchStats]:
        taken, masked = np.split(self.choices.mean, 2)
        sizes = self.spec.actions.branch_sizes[:MAX_TABLE_ROWS]
        table = []
        for branch, (start, end) in enumerate(pairwise(accumulate(sizes, initial=0))):
            listed = slice(start, min(end, start + MAX_TABLE_ROWS))
            change = self._change(self.spec.actions.continuous_size + branch)
            table.append(BranchStats(taken[listed].tolist(), masked[listed].tolist(), [], change))
        return table

    def _change(self, index: int) -> float | None:
        return self.changes[index] if self.changes else None

    def named_sensors(self) -> Iterator[tuple[str, ObservationSpec, Moments]]:
        """Yield the sensors that have values, under names that are printable and unique."""
        names = [
            "".join(letter if letter.isprintable() else "?" for letter in name)
            for name in self.spec.sensor_names
        ]
        if not all(names) or len(set(names)) < len(names):
            names = [f"{name} {index}".lstrip() for index, name in enumerate(names)]
        for name, sensor, moments in zip(names, self.spec.observations, self.sensors, strict=True):
            if sensor.size:
                yield name, sensor, moments

    def scalars(self) -> dict[str, float]:
        """Return the figures of the sensor, action and branch tables, by TensorBoard tag."""
        rows = {f"Sensors/{each.name}": asdict(each) for each in self.sensor_table}
        for index, action in enumerate(self.action_table):
            rows[f"Actions/Continuous {index}"] = asdict(action)
        for index, branch in enumerate(self.branch_table):
            for choice, (taken, masked) in enumerate(zip(branch.taken, branch.masked, strict=True)):
                rows[f"Actions/Branch {index} Choice {choice}"] = {"taken": taken, "masked": masked}
        return {
            f"{group}/{key.capitalize()}": value
            for group, row in rows.items()
            for key, value in row.items()
            if key != "name" and value is not None
        }


def newest_frame(sensor: ObservationSpec) -> slice:
    """Select a stack's newest frame from the flattened entries. Older frames begin as zeros."""
    match = _STACKED.match(sensor.name)
    frames = int(match[1]) if match else 1
    return slice(-max(1, sensor.size // frames), None)


def constant_entries(sensor: ObservationSpec, moments: Moments) -> Bools:
    """Mask the entries of the newest frame that never changed."""
    newest = newest_frame(sensor)
    is_constant: Bools = moments.low[newest] == moments.high[newest]
    return is_constant


def measure_experience(
    spec: BehaviorSpec,
    trajectories: Trajectories,
    earlier: Experience | None,
    rng: np.random.Generator,
    *,
    squashed: bool,
) -> Experience:
    """Return the `earlier` experience with one update's steps added.

    Args:
        squashed: Whether continuous actions pass through tanh.
    """
    rows = trajectories.rows
    decisions = trajectories.decision
    steps = len(trajectories)
    total = steps + (earlier.steps if earlier else 0)
    weight = _weight_of_newest(steps, total)
    sample = decisions[rng.integers(steps, size=min(steps, _SAMPLED_STEPS))]

    sensors = []
    for index, sensor in enumerate(spec.observations):
        readings = rows.observations[index]
        entries = readings.reshape(len(readings), sensor.size)
        moments = Moments.of(entries[_within_budget(sample, sensor.size)])
        if earlier:
            moments = earlier.sensors[index].merged_with(moments, weight)
        sensors.append(_with_rare_changes(sensor, moments, entries, decisions))

    rewards = (rows.reward + rows.group_reward)[trajectories.outcome]
    continuous = _measure_continuous(rows.continuous[sample], squashed)
    choices = _measure_choices(spec, trajectories, sample)
    changes = _measure_changes(trajectories, squashed)
    reward = Moments.of(rewards[:, None])
    agents = len(trajectories.open_episodes)
    outcomes = Outcomes()
    if earlier:
        continuous = earlier.continuous.merged_with(continuous, weight)
        choices = earlier.choices.merged_with(choices, weight)
        reward = earlier.reward.merged_with(reward, weight)
        if changes and earlier.changes:
            changes = tuple(
                np.average([earlier.changes, changes], 0, [1 - weight, weight]).tolist()
            )
        changes = changes or earlier.changes
        agents = agents or earlier.agents
        outcomes = earlier.outcomes
    outcomes = outcomes.extended_by(rows.kind[trajectories.outcome], rewards)
    return Experience(
        spec, total, agents, tuple(sensors), continuous, choices, reward, outcomes, changes
    )


def _applied(raw: Array, squashed: bool) -> Array:
    applied: Array = np.tanh(raw) if squashed else (raw / CONTINUOUS_RAW_LIMIT).clip(-1, 1)
    return applied


def _measure_changes(trajectories: Trajectories, squashed: bool) -> tuple[float, ...]:
    """Compare each action with the next of the same episode. Return nothing if none has a next."""
    rows = trajectories.rows
    continues = np.flatnonzero(rows.kind[trajectories.outcome] == RowKind.DECISION)
    if not len(continues):
        return ()
    steps = continues[:: math.ceil(len(continues) / _SAMPLED_STEPS)]
    pairs = np.array([trajectories.decision[steps], trajectories.outcome[steps]])
    before, after = _applied(rows.continuous[pairs], squashed)
    earlier_choices, later_choices = rows.discrete[pairs]
    changes = np.hstack([np.abs(after - before), earlier_choices != later_choices])
    return tuple(changes.mean(axis=0).tolist())


def _measure_continuous(raw: Array, squashed: bool) -> Moments:
    applied = _applied(raw, squashed)
    is_saturated = np.abs(applied) >= _SATURATED
    return Moments.of(np.hstack([applied, is_saturated]))


def _measure_choices(spec: BehaviorSpec, trajectories: Trajectories, sample: Ints) -> Moments:
    rows = trajectories.rows
    sample = _within_budget(sample, spec.actions.choices)
    is_taken = one_hot_choices(spec, rows.discrete[sample])
    is_masked = ~rows.action_mask[sample]
    moments = Moments.of(np.hstack([is_taken, is_masked]))
    # A sample would miss a choice that is rarely allowed, so every decision is read for this.
    is_always_masked = ~rows.action_mask[trajectories.decision].any(axis=0)
    moments.low[spec.actions.choices :] = is_always_masked
    return moments


def one_hot_choices(spec: BehaviorSpec, discrete: Ints) -> Bools:
    """Map choices, [R, D], to a mask, [R, C]."""
    taken = np.zeros((len(discrete), spec.actions.choices), bool)
    offsets = np.cumsum([0, *spec.actions.branch_sizes])[:-1]
    np.put_along_axis(taken, discrete + offsets, True, axis=1)
    return taken


def _weight_of_newest(steps: int, total: float) -> float:
    """Return the share of a running mean that the newest steps get."""
    return min(1.0, steps / min(total, MEMORY_STEPS))


def _within_budget(sample: Ints, values_per_row: int) -> Ints:
    """Shorten a sample of rows until it holds no more than `_SAMPLED_VALUES` values."""
    return sample[: max(2, _SAMPLED_VALUES // max(1, values_per_row))]


def _with_rare_changes(
    sensor: ObservationSpec, moments: Moments, entries: Array, decisions: Ints
) -> Moments:
    """Read every step before calling anything constant, since a sample would miss a rare event."""
    is_constant = constant_entries(sensor, moments)
    # A vector is judged entry by entry, and an image or a buffer as a whole.
    seems_constant = is_constant.any() if sensor.is_flat else is_constant.all()
    if seems_constant:
        rows = max(1, _BYTES_PER_PASS // sensor.nbytes)
        for start in range(0, len(decisions), rows):
            moments = moments.widened_by(entries[decisions[start : start + rows]])
    return moments
