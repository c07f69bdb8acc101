"""Telling whether a Play's observations are like those that a behaviour has learned from.

A *Play* lasts from the Editor's Play to its Stop, or from a start or resume to the run's end.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from trainer_service.core.arrays import Array, Bools, Ints
from trainer_service.core.fragment import Fragment, RowKind
from trainer_service.core.specs import BehaviorSpec, ObservationSpec
from trainer_service.diagnostics.experience import newest_frame

_MIN_STEPS = 200  # With fewer steps, a still entry means nothing and a range is incomplete.
_MAX_WATCHED_STEPS = 5000  # After this many steps of a Play, a change is put down to learning.
_STEPS_BETWEEN_SAMPLES = 1000  # once a Play is no longer watched
_MAX_ENTRIES = 1024  # A larger sensor, an image or a buffer is judged by its mean.
_MAX_ROWS = 256
_DEVIATIONS = 3  # A range that is estimated from a normaliser reaches this far from the mean.
_STILL_FACTOR = 4  # An entry is frozen once it is still this many times longer than ever before.
_MIN_CHANGED_SHARE = 0.25  # of a sensor's varying entries, since one rare event means little


class SensorProfile(NamedTuple):
    """The range and stillness of one sensor. Each array has an element for each of V entries.

    Attributes:
        still_steps: For how many steps the entry has had its `last` value.
    """

    low: Array
    high: Array
    last: Array
    still_steps: Array
    longest_still_steps: Array

    @classmethod
    def starting_at(cls, reading: Array) -> Self:
        return cls(reading, reading, reading, np.zeros(len(reading)), np.zeros(len(reading)))

    @property
    def varies(self) -> Bools:
        varies: Bools = self.high > self.low
        return varies

    def extended(self, readings: Array, steps: int) -> Self:
        """Add readings, [R, V], that were sampled from `steps` steps."""
        low = readings.min(axis=0)
        high = readings.max(axis=0)
        is_still = (low == high) & (low == self.last)
        still_steps = np.where(is_still, self.still_steps + steps, 0)
        return type(self)(
            np.minimum(self.low, low),
            np.maximum(self.high, high),
            readings[-1],
            still_steps,
            np.maximum(self.longest_still_steps, still_steps),
        )


@dataclass(frozen=True)
class ObservationProfile:
    """The range of a behaviour's observations, and how long each entry has stayed the same.

    Attributes:
        readings: Each sensor's latest readings, [R, V]. A checkpoint does not store them.
    """

    steps: int = 0
    sensors: Sequence[SensorProfile] = ()
    readings: Sequence[Array] = ()

    @classmethod
    def from_arrays(cls, spec: BehaviorSpec, arrays: Mapping[str, Array]) -> Self:
        """Undo `to_arrays`. Other arrays are ignored."""
        if "profile.steps" not in arrays:
            return cls()
        sensors = [SensorProfile(*arrays[f"profile.{i}"]) for i in range(len(spec.observations))]
        return cls(int(arrays["profile.steps"][0]), sensors)

    @classmethod
    def from_normalizer(cls, spec: BehaviorSpec, tensors: Mapping[str, Array]) -> Self:
        """Estimate a checkpoint's missing profile. A sensor without a normaliser has no limits."""
        sensors = []
        for index, sensor in enumerate(spec.observations):
            zeros = _entries(sensor, np.zeros((1, sensor.size)))[0]
            mean = zeros
            reach = zeros + np.inf
            prefix = f"policy.normalizer.sensors.{index}"
            if f"{prefix}.mean" in tensors and _is_judged_by_entry(sensor):
                mean = tensors[f"{prefix}.mean"][newest_frame(sensor)]
                reach = _DEVIATIONS * tensors[f"{prefix}.std"][newest_frame(sensor)] + 1
            sensors.append(SensorProfile(mean - reach, mean + reach, mean, zeros, zeros + np.inf))
        return cls(_MAX_WATCHED_STEPS, sensors)

    def to_arrays(self) -> dict[str, Array]:
        if not self.steps:
            return {}
        arrays = {f"profile.{index}": np.array(each) for index, each in enumerate(self.sensors)}
        return {**arrays, "profile.steps": np.array([self.steps], np.int64)}

    def extended(self, readings: Sequence[Array], steps: int) -> Self:
        sensors = self.sensors or [SensorProfile.starting_at(each[0]) for each in readings]
        earlier = self.readings or [each[:0] for each in readings]
        return type(self)(
            self.steps + steps,
            [sensor.extended(each, steps) for sensor, each in zip(sensors, readings, strict=True)],
            [np.concatenate(pair)[-_MAX_ROWS:] for pair in zip(earlier, readings, strict=True)],
        )


def describe_changes(
    spec: BehaviorSpec, learned: ObservationProfile, play: ObservationProfile
) -> Iterator[str]:
    """Yield a sentence for each sensor that is unlike what was learned."""
    if not (learned.steps and play.steps):
        return
    shortest_steps = min(learned.steps, play.steps)
    is_settled = shortest_steps >= _MIN_STEPS
    sensors = zip(spec.observations, learned.sensors, play.sensors, play.readings, strict=True)
    for sensor, before, now, readings in sensors:
        far_entries = _find_far_entries(before, learned.steps, readings)
        has_stopped = before.varies & ~now.varies
        has_stopped &= play.steps > _STILL_FACTOR * before.longest_still_steps
        has_started = now.varies & ~before.varies
        has_started &= shortest_steps > _STILL_FACTOR * now.longest_still_steps
        enough_entries = max(1, _MIN_CHANGED_SHARE * (before.varies | now.varies).sum())
        if len(far_entries):
            index = int(far_entries[0])
            entry = f"Index {index}" if _is_judged_by_entry(sensor) else "The mean"
            yield (
                f"{entry} of the sensor {sensor.name!r} is about "
                f"{np.median(readings[:, index]):.4g}, and has only been from "
                f"{before.low[index]:.4g} to {before.high[index]:.4g}."
            )
        elif is_settled and has_stopped.sum() >= enough_entries:
            yield f"{_subject(sensor, has_stopped)} stopped changing."
        elif is_settled and has_started.sum() >= enough_entries:
            yield f"{_subject(sensor, has_started)} begun to change, for the first time."


def _find_far_entries(learned: SensorProfile, learned_steps: int, readings: Array) -> Ints:
    """Find the entries whose readings are mostly a whole range's width outside that range."""
    width_if_constant = np.maximum(1, abs(learned.low))
    width = np.where(learned.varies, learned.high - learned.low, width_if_constant)
    if learned_steps < _MIN_STEPS:  # The range is still incomplete.
        width = np.maximum(width, np.maximum(1, abs(learned.low) / 2))
    is_far = (readings < learned.low - width) | (readings > learned.high + width)
    return np.flatnonzero(is_far.mean(axis=0) > 0.5)


class PlayWatch:
    """Keeps a behaviour's profile current, and compares the start of each Play with it.

    Attributes:
        profile: The profile of all that the behaviour has seen.
        play: The profile of the watched part of this Play.
        is_watching: Whether this Play may yet turn out to be unlike the earlier Plays.
        changes: Sentences on how this Play is unlike the earlier Plays. Empty if it is alike.
    """

    def __init__(
        self, spec: BehaviorSpec, profile: ObservationProfile, estimate: ObservationProfile
    ) -> None:
        """`estimate` stands in for `profile` while the profile is empty."""
        self.profile = profile
        self._estimate = estimate
        self.play = ObservationProfile()
        self.is_watching = False
        self.changes = ""
        self._spec = spec
        self._learned = profile
        self._skipped_steps = 0

    def begin_play(self) -> None:
        self._learned = self.profile if self.profile.steps else self._estimate
        self.play = ObservationProfile()
        self.is_watching = self._learned.steps > 0
        self.changes = ""

    def observe(self, fragment: Fragment) -> bool:
        """Take in a fragment that has decisions. Return True if it shows a changed scene."""
        steps = self._skipped_steps + fragment.decisions
        is_sampled = not self.is_watching and self.profile.steps >= _MAX_WATCHED_STEPS
        if is_sampled and steps < _STEPS_BETWEEN_SAMPLES:
            self._skipped_steps = steps
            return False
        self._skipped_steps = 0
        rows = np.flatnonzero(fragment.kind == RowKind.DECISION)
        stride = math.ceil(len(rows) / _MAX_ROWS)
        rows = rows[::stride]
        sensors = zip(self._spec.observations, fragment.observations, strict=True)
        readings = [_entries(sensor, values[rows]) for sensor, values in sensors]
        if not self.is_watching:
            self.profile = self.profile.extended(readings, steps)
            return False
        self.play = self.play.extended(readings, fragment.decisions)
        if self.play.steps >= _MIN_STEPS:  # A shorter Play may be a mistake that went unnoticed.
            self.profile = self.profile.extended(readings, steps)
        self.changes = " ".join(describe_changes(self._spec, self._learned, self.play))
        # A Play that lasts longer than all earlier ones may rightly reach new places.
        watched_steps = min(_MAX_WATCHED_STEPS, max(_MIN_STEPS, self._learned.steps))
        self.is_watching = self.play.steps < watched_steps and not self.changes
        return bool(self.changes)


def _is_judged_by_entry(sensor: ObservationSpec) -> bool:
    return sensor.is_flat and sensor.size <= _MAX_ENTRIES


def _entries(sensor: ObservationSpec, readings: Array) -> Array:
    """Reduce readings, [R, *shape], to the V entries that are judged."""
    values = readings.reshape(len(readings), sensor.size)[:, newest_frame(sensor)]
    if _is_judged_by_entry(sensor) or not sensor.size:
        return values.astype(float)
    mean: Array = values.mean(axis=1, keepdims=True, dtype=float)
    return mean


def _subject(sensor: ObservationSpec, is_changed: Bools) -> str:
    """Begin a sentence about a sensor's changed entries, up to the verb `has` or `have`."""
    if not _is_judged_by_entry(sensor):
        return f"The sensor {sensor.name!r} has"
    return f"Of the {len(is_changed)} values of the sensor {sensor.name!r}, {is_changed.sum()} have"
