"""Clipping isolated spikes in observations and rewards, before the policy or the learner see them.

One spike would inflate a normaliser's deviation for the rest of the run, or make a critic diverge.
A value is a spike if it is large in itself and far beyond all earlier values in its place, but only
until such values recur: then the range has changed.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trainer_service.core.arrays import Array, Bools
from trainer_service.core.fragment import RowKind
from trainer_service.core.logs import Throttle
from trainer_service.core.protocol import Notice
from trainer_service.core.simulation import Entries
from trainer_service.core.specs import BehaviorSpec

_SPIKE_RATIO = 100.0  # to the largest earlier value
_MAX_GROWTH = 2.0  # of the range in one message, so that an explosion does not widen it in time
_HEADROOM = 3.0  # of the limit over a spike that has been believed
# A spike is believed when it is frequent: in so many of about the last `_RECENT_ROWS` rows. One
# message counts as a few rows at most, since one glitch may reach every agent.
_FREQUENT_ROWS, _RECENT_ROWS, _MAX_ROWS_PER_MESSAGE = 50, 10_000, 16
# Far enough past the limit, it takes more than one agent that is stuck for an episode.
_EXTREME_RATIO, _FREQUENT_EXTREME_ROWS = 1e4, 1000
_RECURRENCES = 2.5  # The third moderate spike is believed, if the first two have not faded.


class _Rule(NamedTuple):
    """How ready a kind of value is to be believed.

    Attributes:
        plausible: Nothing up to this is ever a spike.
        moderate_ratio: Up to this ratio to the limit, a spike need only recur, and not be frequent.
        memory_rows: After this many rows, such a spike counts for 1/e of one.
    """

    plausible: float
    moderate_ratio: float
    memory_rows: float


_OBSERVATION = _Rule(500.0, 100.0, 100_000)  # Degrees and bytes pass.
_REWARD = _Rule(1e4, _EXTREME_RATIO, math.inf)  # A win may be both large and very rare.


class _Range:
    """The magnitudes that each column of a sensor, or a reward, has had so far.

    Attributes:
        widened_to: The last spike that was believed, for its owner to report and clear.
    """

    def __init__(self, columns: int, rule: _Rule) -> None:
        self._rule, self._bound = rule, np.ones(columns, np.float32)
        self._least_limit = np.full(columns, rule.plausible)
        self._recurrences, self._recent_spikes = np.zeros((2, columns))
        self._rows = self._rows_at_last_spike = 0
        self.widened_to: float | None = None

    def start_from(self, values: Array) -> None:
        """Take the typical agent's values as the range, there being nothing else to go by.

        Args:
            values: As for `clip`.
        """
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
        peaks, limit = by_row.max(axis=0), np.maximum(self._least_limit, _SPIKE_RATIO * self._bound)
        is_spike = peaks > limit
        self._bound = np.where(
            is_spike, self._bound, peaks.clip(self._bound, _MAX_GROWTH * self._bound)
        )
        if not is_spike.any():
            return values
        if (is_believed := self._weigh(by_row > limit, peaks / limit)).any():
            self._least_limit[is_believed] = _HEADROOM * peaks[is_believed]
            self.widened_to = float(peaks[is_believed].max())
        if not (is_spike := is_spike & ~is_believed).any():
            return values
        return np.where((magnitudes > limit) & is_spike, np.copysign(self._bound, values), values)

    def _by_row(self, magnitudes: Array) -> Array:
        peaks: Array = magnitudes.reshape(len(magnitudes), -1, len(self._bound)).max(axis=1)
        return peaks  # [R, columns]

    def _weigh(self, spikes: Bools, ratios: Array) -> Bools:
        """Count a message's spikes, [R, columns], and say in which columns they are now normal."""
        counts, rows_since = spikes.sum(axis=0), self._rows - self._rows_at_last_spike
        is_moderate = (counts > 0) & (ratios < self._rule.moderate_ratio)
        self._recent_spikes *= math.exp(-rows_since / _RECENT_ROWS)
        self._recent_spikes += counts * min(1.0, _MAX_ROWS_PER_MESSAGE / len(spikes))
        self._recurrences *= math.exp(-rows_since / self._rule.memory_rows)
        self._recurrences += is_moderate
        self._rows_at_last_spike = self._rows
        needed = np.where(ratios < _EXTREME_RATIO, _FREQUENT_ROWS, _FREQUENT_EXTREME_ROWS)
        is_frequent = (counts > 0) & (self._recent_spikes >= needed)
        is_believed: Bools = is_frequent | (is_moderate & (self._recurrences >= _RECURRENCES))
        self._recurrences[is_believed] = self._recent_spikes[is_believed] = 0
        return is_believed


class OutlierFilter:
    """Clips one behaviour's spikes to the range seen so far, and warns of them now and then."""

    def __init__(self, spec: BehaviorSpec, notify: Callable[[Notice], None]) -> None:
        """Start with no values seen.

        Args:
            spec: The behaviour.
            notify: Shows the user a line.
        """
        self._name, self._notify, self._throttle = spec.name, notify, Throttle()
        self._doubted: tuple[Array, ...] | None = None
        self._has_started, self._widenings = False, Throttle()
        self._ranges = [
            *(
                _Range(1 if sensor.is_image else sensor.shape[-1], _OBSERVATION)
                for sensor in spec.observations
            ),
            _Range(1, _REWARD),
            _Range(1, _REWARD),
        ]
        self._sources = [
            *(f"the sensor {sensor.name!r}" for sensor in spec.observations),
            "its reward",
            "its group reward",
        ]

    def __call__(self, entries: Entries) -> Entries:
        """Return the same entries if they have no spike, or else a clipped copy.

        Args:
            entries: With finite values.
        """
        if not self._has_started and self._is_doubtful_start(entries):
            blank = tuple(map(np.zeros_like, entries.observations))
            return replace(
                entries, kind=np.full_like(entries.kind, RowKind.INVALID), observations=blank
            )
        given = (*entries.observations, entries.reward, entries.group_reward)
        clipped = list(map(_Range.clip, self._ranges, given))
        has_spike = False
        for source, own, before, after in zip(
            self._sources, self._ranges, given, clipped, strict=True
        ):
            if own.widened_to is not None:
                self._report_widening(source, own)
            if after is not before:
                self._warn(source, before, after)
                has_spike = True
        if not has_spike:
            return entries
        *observations, reward, group_reward = clipped
        return replace(
            entries, observations=tuple(observations), reward=reward, group_reward=group_reward
        )

    def _is_doubtful_start(self, entries: Entries) -> bool:
        """Leave out a first message with large values. Only the second shows if they are normal."""
        peaks = (np.abs(readings).max(initial=0) for readings in entries.observations)
        if self._doubted is None and max(peaks, default=0) > _OBSERVATION.plausible:
            self._doubted = entries.observations
            return True
        self._has_started = True
        for own, readings in zip(self._ranges, entries.observations, strict=False):
            own.start_from(readings)
        for source, own, readings in zip(
            self._sources, self._ranges, self._doubted or (), strict=False
        ):
            if (clipped := own.clip(readings)) is not readings:
                self._warn(source, readings, clipped)
        return False

    def _report_widening(self, source: str, widened: _Range) -> None:
        if self._widenings.is_due():
            text = (
                f"Agents of {self._name!r} keep having values such as {widened.widened_to:g} at "
                f"{source}, so those are now trained on as they are."
            )
            self._notify(Notice(text, is_warning=True))
        widened.widened_to = None

    def _warn(self, source: str, before: Array, after: Array) -> None:
        if self._throttle.is_due():
            place = tuple(np.argwhere(before != after)[0])
            index = f"index {', '.join(map(str, place[1:]))} of " if place[1:] else ""
            text = (
                f"An agent of {self._name!r} had {before[place]:g} at {index}{source}, far beyond "
                f"all earlier values. It is clipped to {after[place]:g}, so that one spike "
                "cannot spoil the run. If such values keep coming, they are taken as they are."
            )
            self._notify(Notice(text, is_warning=True))
