"""Matching a behaviour's sensors and actions with those that it had in an earlier scene."""

import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from functools import reduce
from itertools import zip_longest
from typing import NamedTuple

from trainer_service.core.errors import CorralError
from trainer_service.core.index_map import IndexMap
from trainer_service.core.specs import BehaviorSpec, ObservationSpec

ChangedEntries = Mapping[str, Collection[int]]
"""By sensor name, the positions at which entries were added or removed."""

_STACKING = re.compile(r"StackingSensor_size([1-9]\d{0,8})_")
_VECTOR_SIZE = re.compile(r"_size\d+")


class SensorMatch(NamedTuple):
    """What a sensor was in the earlier scene.

    Attributes:
        old_index: Its place among the earlier sensors.
        entries: Of a vector's or table's values, an entity's features, or an image's channels.
        description: How it has changed, or nothing.
    """

    old_index: int
    entries: IndexMap
    description: str


class SceneChange:
    """How one behaviour differs from its earlier self.

    Attributes:
        sensors: By present index, for the sensors that are not new.
        continuous: Maps the continuous actions.
        branches: Map each present discrete branch's choices, and then each removed one's.
    """

    def __init__(self, old: BehaviorSpec, new: BehaviorSpec, changed: ChangedEntries) -> None:
        """Match the sensors by name and kind, and then the renamed ones by shape.

        Raises:
            CorralError: `changed` does not account for a sensor's change of size.
        """
        self.old, self.new = old, new
        self.sensors = {
            index: _match(old.observations[was], new.observations[index], was, changed)
            for index, was in sorted(_pair_sensors(old, new).items())
        }
        self.continuous = IndexMap.resized(old.actions.continuous_size, new.actions.continuous_size)
        sizes = zip_longest(old.actions.branch_sizes, new.actions.branch_sizes, fillvalue=0)
        self.branches = [IndexMap.resized(*pair) for pair in sizes]

    @property
    def is_empty(self) -> bool:
        """Whether the same weights mean the same, though sensors may have been renamed."""
        is_in_place = all(
            match.old_index == index and not match.description
            for index, match in self.sensors.items()
        )
        counts = {len(self.sensors), len(self.old.observations), len(self.new.observations)}
        return is_in_place and len(counts) == 1 and self.old.actions == self.new.actions

    def describe(self) -> Iterator[str]:
        """Yield a sentence for each sensor, and one for the actions if they have changed."""
        old, new = self.old, self.new
        for index, sensor in enumerate(new.observations):
            if (match := self.sensors.get(index)) is None:
                yield f"The sensor {sensor.name!r} is new."
            elif (name := old.observations[match.old_index].name) == sensor.name:
                yield f"The sensor {name!r} is kept{match.description}."
            else:
                yield f"The sensor {sensor.name!r} was {name!r}{match.description}."
        kept = {match.old_index for match in self.sensors.values()}
        for index, sensor in enumerate(old.observations):
            if index not in kept:
                yield f"The sensor {sensor.name!r} is gone, and so is what was learned from it."
        if old.actions != new.actions:
            yield (
                f"It has {new.actions.describe()}, and had {old.actions.describe()}. They are "
                "matched from the first."
            )


def plain_name(sensor: ObservationSpec) -> str:
    """Return a sensor's name without the sizes that Unity puts in it."""
    return _VECTOR_SIZE.sub("", _STACKING.sub("", sensor.name))


def _pair_sensors(old: BehaviorSpec, new: BehaviorSpec) -> dict[int, int]:
    """Return each surviving sensor's old index by its new one. Look-alikes keep their order."""
    keys: tuple[Callable[[ObservationSpec], Hashable], ...] = (
        lambda sensor: (sensor.name, sensor.shape),
        lambda sensor: (plain_name(sensor), len(sensor.shape)),
        lambda sensor: sensor.shape,
    )
    pairs, unpaired = dict[int, int](), dict(enumerate(old.observations))
    for key in keys:
        for index, sensor in enumerate(new.observations):
            alike = (i for i, each in unpaired.items() if key(each) == key(sensor))
            was = next((i for i in alike if unpaired[i].is_flat == sensor.is_flat), None)
            if index not in pairs and was is not None:
                pairs[index] = was
                del unpaired[was]
    return pairs


def _match(
    old: ObservationSpec, new: ObservationSpec, index: int, changed: ChangedEntries
) -> SensorMatch:
    axis = 0 if new.is_image else -1
    (old_stacks, old_size), (stacks, size) = _unstacked(old, axis), _unstacked(new, axis)
    if old.shape == new.shape and plain_name(old) != plain_name(new):
        old_stacks, old_size = stacks, size  # It has only been renamed.
    names = [name for name in (new.name, old.name, plain_name(new)) if name in changed]
    positions = changed[names[0]] if names and size != old_size else None
    if positions and (
        len(positions) != abs(size - old_size) or max(positions) >= max(size, old_size)
    ):
        raise CorralError(
            f"The sensor {new.name!r} has gone from {old_size} entries to {size}, so --changed-at "
            f"must name {abs(size - old_size)} of 0 to {max(size, old_size) - 1}."
        )
    # Unity stacks the oldest observation first, so slots come and go at the front.
    slots = IndexMap.resized(old_stacks, stacks, range(abs(stacks - old_stacks)))
    rows = map(IndexMap.resized, old.shape[:-1], new.shape[:-1]) if new.is_table else ()
    entries = reduce(IndexMap.by, (*rows, slots, IndexMap.resized(old_size, size, positions)))

    changes = []
    if size != old_size:
        kind = "channels" if new.is_image else "entries"
        where = f"at {', '.join(map(str, sorted(positions)))}" if positions else "at the end"
        changes.append(f"{size} {kind} for {old_size}, taken to differ {where}")
    if stacks != old_stacks:
        changes.append(f"{stacks} stacked for {old_stacks}")
    if new.is_table and old.shape[:-1] != new.shape[:-1]:
        changes.append(f"the shape {list(new.shape)} for {list(old.shape)}")
    if new.is_image and old.shape[1:] != new.shape[1:]:
        changes.append("another resolution, which it must learn again")
    if new.is_goal != old.is_goal:
        changes.append("the type Goal Signal" if new.is_goal else "the type Default")
    return SensorMatch(index, entries, f", with {' and '.join(changes)}" if changes else "")


def _unstacked(sensor: ObservationSpec, axis: int) -> tuple[int, int]:
    """Return the number of stacked observations along an axis, and the size of each."""
    size, match = sensor.shape[axis], _STACKING.match(sensor.name)
    stacks = int(match[1]) if match and size and size % int(match[1]) == 0 else 1
    return stacks, size // stacks
