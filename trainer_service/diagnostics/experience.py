"""Statistics of the sensors, actions and rewards that a behaviour trains on."""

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
from trainer_service.core.stats.run_stats import ActionStats, BranchStats, SensorStats
from trainer_service.core.trajectories import Trajectories
from trainer_service.diagnostics.moments import MEMORY_STEPS, Moments

_SAMPLED_STEPS, _SAMPLED_VALUES = 256, 1 << 15  # of each update; the second for each sensor
_BYTES_PER_PASS = 8 << 20
_SATURATED = 0.99
_MAX_LISTED = 256  # continuous actions, branches, and choices of a branch
_OTHER_MOMENTS = ("continuous", "choices", "reward")
_STACKED = re.compile(r"StackingSensor_size([1-9]\d{0,3})_")


class Outcomes(NamedTuple):
    """How often steps have ended an episode or been rewarded.

    Attributes:
        steps: How many were counted. Checkpoints of older versions have counted none.
        terminated: The episodes that the scene ended.
        truncated: The episodes that Max Step ended.
        feedback_share: Of the latest steps, those that ended an episode, or whose reward was
            positive or unlike the usual one. A fixed cost for each step tells the agent nothing.
    """

    steps: float = 0
    terminated: float = 0
    truncated: float = 0
    feedback_share: float = 0

    def extended_by(self, kind: Ints, reward: Array) -> "Outcomes":
        """Add steps, by the `RowKind` and the reward of each one's outcome, [N]."""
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
        steps: How many have been measured. Sensors and actions are sampled from each update.
        agents: With an unfinished episode at the last update that had any.
        sensors: Over each sensor's flattened entries, with 8-bit pixels from 0 to 255.
        continuous: Of the K actions as Unity applies them, and then of whether each is saturated.
        choices: Of whether each of the C choices is taken, and then of whether each is masked.
        reward: Of one value: a step's own reward plus its group's.
    """

    spec: BehaviorSpec
    steps: int
    agents: int
    sensors: tuple[Moments, ...]
    continuous: Moments
    choices: Moments
    reward: Moments
    outcomes: Outcomes

    @classmethod
    def from_arrays(cls, spec: BehaviorSpec, arrays: Mapping[str, Array]) -> "Experience | None":
        """Undo `to_arrays`. Other arrays are ignored."""
        if "counts" not in arrays:
            return None
        steps, agents = arrays["counts"].tolist()
        names = (*(f"sensor.{i}" for i in range(len(spec.observations))), *_OTHER_MOMENTS)
        *sensors, continuous, choices, reward = (Moments(*arrays[name]) for name in names)
        outcomes = Outcomes(*map(float, arrays.get("outcomes", ())))
        return cls(spec, steps, agents, tuple(sensors), continuous, choices, reward, outcomes)

    def to_arrays(self) -> dict[str, Array]:
        moments = {f"sensor.{index}": each for index, each in enumerate(self.sensors)}
        moments |= {name: getattr(self, name) for name in _OTHER_MOMENTS}
        arrays = {name: np.array(each) for name, each in moments.items()}
        arrays["outcomes"] = np.array(self.outcomes, float)
        return {**arrays, "counts": np.array([self.steps, self.agents], np.int64)}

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
            (low, high, mean, variance) = moments
            figures = low.min(), high.max(), mean.mean(), np.sqrt(variance.mean())
            table.append(SensorStats(name, *(unit * float(each) for each in figures)))
        return table

    @cached_property
    def action_table(self) -> list[ActionStats]:
        size = self.spec.actions.continuous_size
        (low, high, mean, variance) = self.continuous
        columns = low[:size], high[:size], mean[:size], np.sqrt(variance[:size]), mean[size:]
        return [ActionStats(*row) for row in np.transpose(columns)[:_MAX_LISTED].tolist()]

    @cached_property
    def branch_table(self) -> list[BranchStats]:
        taken, masked = np.split(self.choices.mean, 2)
        bounds = pairwise(accumulate(self.spec.actions.branch_sizes[:_MAX_LISTED], initial=0))
        return [
            BranchStats(*(each[start:end][:_MAX_LISTED].tolist() for each in (taken, masked)))
            for start, end in bounds
        ]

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
        """Return the three tables by TensorBoard tag."""
        rows = {f"Sensors/{each.name}": asdict(each) for each in self.sensor_table}
        rows |= {f"Actions/Continuous {i}": asdict(a) for i, a in enumerate(self.action_table)}
        for index, branch in enumerate(self.branch_table):
            for choice, (taken, masked) in enumerate(zip(branch.taken, branch.masked, strict=True)):
                rows[f"Actions/Branch {index} Choice {choice}"] = {"taken": taken, "masked": masked}
        return {
            f"{group}/{key.capitalize()}": value
            for group, row in rows.items()
            for key, value in row.items()
            if key != "name"
        }


def newest_frame(sensor: ObservationSpec) -> slice:
    """Select from a sensor's flattened entries. Older frames of a stack begin as zeros."""
    frames = int(match[1]) if (match := _STACKED.match(sensor.name)) else 1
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
    """Add an update's steps. `squashed` is whether continuous actions pass through tanh."""
    rows = trajectories.rows
    decisions = trajectories.decision
    steps = len(trajectories)
    sample = decisions[rng.integers(steps, size=min(steps, _SAMPLED_STEPS))]
    raw = rows.continuous[sample]
    applied = np.tanh(raw) if squashed else (raw / CONTINUOUS_RAW_LIMIT).clip(-1, 1)
    chosen = _within_budget(sample, spec.actions.choices)
    taken = one_hot_choices(spec, rows.discrete[chosen])
    reward = (rows.reward + rows.group_reward)[trajectories.outcome, None]
    total = steps + (earlier.steps if earlier else 0)
    weight = _weight_of_newest(steps, total)
    outcomes = earlier.outcomes if earlier else Outcomes()
    choices = Moments.of(np.hstack([taken, ~rows.action_mask[chosen]]))
    # A sample would miss a choice that is rarely allowed.
    stays_masked = ~rows.action_mask[decisions].any(axis=0)
    choices.low[spec.actions.choices :] = stays_masked

    sensors = []
    for index, (sensor, readings) in enumerate(
        zip(spec.observations, rows.observations, strict=True)
    ):
        entries = readings.reshape(len(readings), sensor.size)
        moments = Moments.of(entries[_within_budget(sample, sensor.size)])
        if earlier:
            moments = earlier.sensors[index].merged_with(moments, weight)
        sensors.append(_with_rare_changes(sensor, moments, entries, decisions))
    new = Experience(
        spec,
        total,
        len(trajectories.open_episodes) or (earlier.agents if earlier else 0),
        tuple(sensors),
        Moments.of(np.hstack([applied, np.abs(applied) >= _SATURATED])),
        choices,
        Moments.of(reward),
        outcomes.extended_by(rows.kind[trajectories.outcome], reward[:, 0]),
    )
    if earlier is None:
        return new
    return replace(
        new,
        continuous=earlier.continuous.merged_with(new.continuous, weight),
        choices=earlier.choices.merged_with(new.choices, weight),
        reward=earlier.reward.merged_with(new.reward, weight),
    )


def one_hot_choices(spec: BehaviorSpec, discrete: Ints) -> Bools:
    """Map choices, [R, D], to a mask, [R, C]."""
    taken = np.zeros((len(discrete), spec.actions.choices), bool)
    offsets = np.cumsum([0, *spec.actions.branch_sizes])[:-1]
    np.put_along_axis(taken, discrete + offsets, True, axis=1)
    return taken


def _weight_of_newest(steps: int, total: float) -> float:
    return min(1.0, steps / min(total, MEMORY_STEPS))


def _within_budget(sample: Ints, values_per_row: int) -> Ints:
    return sample[: max(2, _SAMPLED_VALUES // max(1, values_per_row))]


def _with_rare_changes(
    sensor: ObservationSpec, moments: Moments, entries: Array, decisions: Ints
) -> Moments:
    """Read every step before calling anything constant, since a sample would miss a rare event."""
    is_constant = constant_entries(sensor, moments)
    if is_constant.any() if sensor.is_flat else is_constant.all():
        rows = max(1, _BYTES_PER_PASS // sensor.nbytes)
        for start in range(0, len(decisions), rows):
            moments = moments.widened_by(entries[decisions[start : start + rows]])
    return moments
