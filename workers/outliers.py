"""Clipping isolated spikes in observations and rewards, before the policy or the learner see them.

One spike would inflate a normaliser's deviation for the rest of the run, or make a critic diverge.
A value is a spike if it is large in itself and far beyond all earlier values in its place, but only
until such values recur: then the range has changed.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from trainer_service.core.arrays import Array, Bools
from trainer_service.core.conversation import Notice
from trainer_service.core.simulation import Entries
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.throttle import Throttle

# Nothing up to these is ever a spike. Degrees and bytes pass, and so does a win worth 10,000.
_PLAUSIBLE_OBSERVATION, _PLAUSIBLE_REWARD = 500.0, 1e4
_SPIKE_RATIO = 100.0  # to the largest earlier value
_MAX_GROWTH = 2.0  # of the range in one message, so that an explosion does not widen it in time
# A spike within this ratio of the limit is believed when it has come in so many messages.
_MODERATE_RATIO, _MODERATE_MESSAGES = 100.0, 3
# A larger one must be frequent: in this many of about the last `_RECENT_ROWS` rows. One message
# counts for a few rows at most, since one glitch may reach every agent.
_FREQUENT_ROWS, _RECENT_ROWS, _MAX_ROWS_PER_MESSAGE = 50, 10_000, 16


class _Range:
    """The magnitudes that each column of a sensor, or a reward, has had so far."""

    def __init__(self, columns: int, plausible: float) -> None:
        self._plausible, self._bound = plausible, np.ones(columns, np.float32)
        self._spiky_messages, self._recent_spikes = np.zeros((2, columns))
        self._rows = self._rows_at_last_spike = 0

    def clip(self, values: Array) -> Array:
        """Return the same array if it has no spike, or else a clipped copy.

        Args:
            values: [R, ...], whose last axis has the columns, unless there is only one.
        """
        is_first, self._rows = self._rows == 0, self._rows + len(values)
        if values.dtype == np.uint8:
            return values
        magnitudes = np.abs(values)
        if magnitudes.max(initial=0) <= self._plausible / _SPIKE_RATIO:
            return values  # The usual case: too small to be a spike, or to move the limit.
        by_row = magnitudes.reshape(len(values), -1, len(self._bound)).max(axis=1)  # [R, columns]
        if is_first:  # The other agents are all that there is to go by.
            typical = np.quantile(by_row, 0.5, axis=0, method="lower")
            self._bound = np.maximum(self._bound, typical)
        peaks, limit = by_row.max(axis=0), np.maximum(self._plausible, _SPIKE_RATIO * self._bound)
        is_spike = peaks > limit
        self._bound = np.where(
            is_spike, self._bound, peaks.clip(self._bound, _MAX_GROWTH * self._bound)
        )
        if not is_spike.any():
            return values
        is_believed = self._weigh(by_row > limit, is_moderate=peaks < _MODERATE_RATIO * limit)
        self._bound[is_believed] = peaks[is_believed]
        if not (is_spike := is_spike & ~is_believed).any():
            return values
        return np.where((magnitudes > limit) & is_spike, np.copysign(self._bound, values), values)

    def _weigh(self, spikes: Bools, is_moderate: Bools) -> Bools:
        """Count a message's spikes, [R, columns], and say in which columns they are now normal."""
        counts = spikes.sum(axis=0)
        self._recent_spikes *= math.exp((self._rows_at_last_spike - self._rows) / _RECENT_ROWS)
        self._recent_spikes += np.minimum(counts, _MAX_ROWS_PER_MESSAGE)
        self._spiky_messages += (counts > 0) & is_moderate
        self._rows_at_last_spike = self._rows
        has_recurred = is_moderate & (self._spiky_messages >= _MODERATE_MESSAGES)
        is_believed: Bools = (counts > 0) & (has_recurred | (self._recent_spikes >= _FREQUENT_ROWS))
        self._spiky_messages[is_believed] = self._recent_spikes[is_believed] = 0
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
        self._ranges = [
            *(
                _Range(1 if sensor.is_image else sensor.shape[-1], _PLAUSIBLE_OBSERVATION)
                for sensor in spec.observations
            ),
            _Range(1, _PLAUSIBLE_REWARD),
            _Range(1, _PLAUSIBLE_REWARD),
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
        given = (*entries.observations, entries.reward, entries.group_reward)
        clipped = list(map(_Range.clip, self._ranges, given))
        for source, before, after in zip(self._sources, given, clipped, strict=True):
            if after is not before:
                self._warn(source, before, after)
                *observations, reward, group_reward = clipped
                return replace(
                    entries,
                    observations=tuple(observations),
                    reward=reward,
                    group_reward=group_reward,
                )
        return entries

    def _warn(self, source: str, before: Array, after: Array) -> None:
        if self._throttle.admits():
            place = tuple(np.argwhere(before != after)[0])
            index = f"index {', '.join(map(str, place[1:]))} of " if place[1:] else ""
            text = (
                f"An agent of {self._name!r} had {before[place]:g} at {index}{source}, far beyond "
                f"all earlier values. It is trained on as {after[place]:g}, so that one spike "
                "cannot spoil the run. If such values keep coming, they are taken as they are."
            )
            self._notify(Notice(text, is_warning=True))
