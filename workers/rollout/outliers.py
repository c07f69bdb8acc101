"""Clipping isolated spikes in observations and rewards, before the policy or the learner see them.

One spike would inflate a normaliser's deviation for the rest of the run, or make a critic diverge.
A value is a spike if it is large in absolute terms and far beyond all earlier values in its column.
When spikes recur, they are accepted as a change of range and are no longer clipped.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trainer_service.core.arrays import Array, Bools
from trainer_service.core.fragment import RowKind
from trainer_service.core.output.logs import Throttle
from trainer_service.core.protocol import Notice
from trainer_service.core.simulation import AgentSteps
from trainer_service.core.specs import BehaviorSpec

_SPIKE_RATIO = 100.0  # to the largest earlier value
_MAX_GROWTH = 2.0  # of the range in one message, so that exploding values outrun the range
_HEADROOM = 3.0  # of the limit over an accepted spike
# A spike is accepted when it occurs in `_FREQUENT_ROWS` of about the last `_RECENT_ROWS` rows. One
# message counts as a few rows at most, since one glitch may reach every agent.
_FREQUENT_ROWS = 50
_RECENT_ROWS = 10_000
_MAX_ROWS_PER_MESSAGE = 16
# An extreme spike needs more rows than one agent that is stuck for an episode would produce.
_EXTREME_RATIO = 1e4
_FREQUENT_EXTREME_ROWS = 1000
_RECURRENCES = 2.5  # The third moderate spike is accepted, if the first two have not faded.


class _SpikeRule(NamedTuple):
    """How readily large values of one kind are accepted.

    Attributes:
        plausible: No magnitude up to this is ever a spike.
        moderate_ratio: A spike below this ratio to the limit is moderate: to be accepted it need
            only recur, and not be frequent.
        memory_rows: After this many rows, a moderate spike counts for 1/e of a recurrence.
    """

    plausible: float
    moderate_ratio: float
    memory_rows: float


_OBSERVATION = _SpikeRule(500.0, 100.0, 100_000)  # Degrees and bytes pass.
_REWARD = _SpikeRule(1e4, _EXTREME_RATIO, math.inf)  # A win may be both large and very rare.


class _RangeTracker:
    """Tracks the magnitudes that each column of a sensor, or a reward, has had so far.

    Attributes:
        source: The sensor or the reward, as warnings name it.
        widened_to: The last accepted spike, which `OutlierFilter` reports and clears.
    """

    def __init__(self, source: str, columns: int, rule: _SpikeRule) -> None:
        self.source = source
        self._rule = rule
        self._bound = np.ones(columns, np.float32)
        self._min_limit = np.full(columns, rule.plausible)
        self._recurrences = np.zeros(columns)
        self._recent_spikes = np.zeros(columns)
        self._rows = 0
        self._rows_at_last_spike = 0
        self.widened_to: float | None = None

    def initialize(self, values: Array) -> None:
        """Set the initial range from the median agent's values, shaped as for `clip`."""
        if values.size and values.dtype != np.uint8:
            typical = np.quantile(self._by_row(np.abs(values)), 0.5, axis=0, method="lower")
            self._bound = np.maximum(self._bound, typical)

    def clip(self, values: Array) -> Array:
        """Return the same array if it has no spike, or else a clipped copy.

        Args:
            values: [R, ...], whose last axis has the columns, unless there is only one.
        """
        self._rows += min(len(values), _MAX_ROWS_PER_MESSAGE)
        if values.dtype == np.uint8:
            return values
        magnitudes = np.abs(values)
        if magnitudes.max(initial=0) <= self._rule.plausible / _SPIKE_RATIO:
            return values  # The usual case: too small to be a spike, or to move the limit.
        by_row = self._by_row(magnitudes)
        peaks = by_row.max(axis=0)
        limit = np.maximum(self._min_limit, _SPIKE_RATIO * self._bound)
        is_spike = peaks > limit
        grown = peaks.clip(self._bound, _MAX_GROWTH * self._bound)
        self._bound = np.where(is_spike, self._bound, grown)
        if not is_spike.any():
            return values
        is_accepted = self._count_spikes(by_row > limit, peaks / limit)
        if is_accepted.any():
            self._min_limit[is_accepted] = _HEADROOM * peaks[is_accepted]
            self.widened_to = float(peaks[is_accepted].max())
        is_clipped = is_spike & ~is_accepted
        if not is_clipped.any():
            return values
        return np.where((magnitudes > limit) & is_clipped, np.copysign(self._bound, values), values)

    def _by_row(self, magnitudes: Array) -> Array:
        peaks: Array = magnitudes.reshape(len(magnitudes), -1, len(self._bound)).max(axis=1)
        return peaks  # [R, columns]

    def _count_spikes(self, spikes: Bools, ratios: Array) -> Bools:
        """Count a message's spikes, [R, columns], and return which columns now accept them."""
        counts = spikes.sum(axis=0)
        rows_since = self._rows - self._rows_at_last_spike
        is_moderate = (counts > 0) & (ratios < self._rule.moderate_ratio)
        self._recent_spikes *= math.exp(-rows_since / _RECENT_ROWS)
        self._recent_spikes += counts * min(1.0, _MAX_ROWS_PER_MESSAGE / len(spikes))
        self._recurrences *= math.exp(-rows_since / self._rule.memory_rows)
        self._recurrences += is_moderate
        self._rows_at_last_spike = self._rows
        needed = np.where(ratios < _EXTREME_RATIO, _FREQUENT_ROWS, _FREQUENT_EXTREME_ROWS)
        is_frequent = (counts > 0) & (self._recent_spikes >= needed)
        is_accepted: Bools = is_frequent | (is_moderate & (self._recurrences >= _RECURRENCES))
        self._recurrences[is_accepted] = 0
        self._recent_spikes[is_accepted] = 0
        return is_accepted


class OutlierFilter:
    """Clips one behaviour's spikes to the range seen so far, with rate-limited warnings."""

    def __init__(self, spec: BehaviorSpec, notify: Callable[[Notice], None]) -> None:
        self._name = spec.name
        self._notify = notify
        self._throttle = Throttle()
        self._held_back: tuple[Array, ...] | None = None
        self._has_started = False
        self._widening_throttle = Throttle()
        self._ranges: list[_RangeTracker] = []
        for sensor in spec.observations:
            width = 1 if sensor.is_image else sensor.shape[-1]
            self._ranges.append(_RangeTracker(f"the sensor {sensor.name!r}", width, _OBSERVATION))
        self._ranges.append(_RangeTracker("its reward", 1, _REWARD))
        self._ranges.append(_RangeTracker("its group reward", 1, _REWARD))

    def __call__(self, entries: AgentSteps) -> AgentSteps:
        """Return the same entries, which must be finite, or a clipped copy if they have a spike."""
        if not self._has_started and self._hold_back_first_message(entries):
            zeros = tuple(map(np.zeros_like, entries.observations))
            return replace(
                entries, kind=np.full_like(entries.kind, RowKind.INVALID), observations=zeros
            )
        raw = (*entries.observations, entries.reward, entries.group_reward)
        clipped = list(map(_RangeTracker.clip, self._ranges, raw))
        has_spike = False
        for tracker, before, after in zip(self._ranges, raw, clipped, strict=True):
            if tracker.widened_to is not None:
                self._report_widening(tracker)
            if after is not before:
                self._warn(tracker.source, before, after)
                has_spike = True
        if not has_spike:
            return entries
        *observations, reward, group_reward = clipped
        return replace(
            entries, observations=tuple(observations), reward=reward, group_reward=group_reward
        )

    def _hold_back_first_message(self, entries: AgentSteps) -> bool:
        """Return True for a first message with large values: only the second shows the range."""
        peaks = (np.abs(readings).max(initial=0) for readings in entries.observations)
        if self._held_back is None and max(peaks, default=0) > _OBSERVATION.plausible:
            self._held_back = entries.observations
            return True
        self._has_started = True
        for tracker, readings in zip(self._ranges, entries.observations, strict=False):
            tracker.initialize(readings)
        for tracker, readings in zip(self._ranges, self._held_back or (), strict=False):
            clipped = tracker.clip(readings)
            if clipped is not readings:
                self._warn(tracker.source, readings, clipped)
        return False

    def _report_widening(self, widened: _RangeTracker) -> None:
        if self._widening_throttle.is_due():
            text = (
                f"Agents of {self._name!r} keep having values such as {widened.widened_to:g} at "
                f"{widened.source}, so such values are now trained on as they are."
            )
            self._notify(Notice(text, is_warning=True))
        widened.widened_to = None

    def _warn(self, source: str, before: Array, after: Array) -> None:
        if self._throttle.is_due():
            where = tuple(np.argwhere(before != after)[0])
            position = ", ".join(map(str, where[1:]))  # empty for a reward
            place = f"index {position} of {source}" if position else source
            text = (
                f"An agent of {self._name!r} had {before[where]:g} at {place}, far beyond all "
                f"earlier values. It is clipped to {after[where]:g}, so that one spike cannot "
                "spoil the run. If such values keep coming, corral accepts them as the new range."
            )
            self._notify(Notice(text, is_warning=True))
