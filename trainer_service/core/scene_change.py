"""Matching a behaviour's sensors and actions with those that it had in an earlier scene."""

import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from functools import reduce
from itertools import groupby, zip_longest
from typing import NamedTuple

from trainer_service.core.errors import CorralError
from trainer_service.core.index_map import IndexMap
from trainer_service.core.output.commands import command_line
from trainer_service.core.specs import BehaviorSpec, ObservationSpec

ChangedEntries = Mapping[str, Collection[int]]
"""By sensor name, the positions at which entries were added or removed."""

_STACKING = re.compile(r"StackingSensor_size([1-9]\d{0,8})_")
_VECTOR_SIZE = re.compile(r"_size\d+")


class FrameChange(NamedTuple):
    """How one observation of a stack has been resized. The description follows a sensor's name."""

    entries: IndexMap
    description: str


FrameFinder = Callable[[int, ObservationSpec, ObservationSpec], FrameChange | None]
"""Given a resized sensor's old index, old spec and new spec, says how it has changed, if known."""


class SensorMatch(NamedTuple):
    """What a sensor was in the earlier scene.

    Attributes:
        old_index: Its place among the earlier sensors.
        entries: Of a vector's or table's values, an entity's features, or an image's channels.
        description: How it has changed, or nothing.
        is_resized: Whether each of its stacked observations has another size.
    """

    old_index: int
    entries: IndexMap
    description: str
    is_resized: bool


class SceneChange:
    """How one behaviour differs from its earlier self.

    Attributes:
        sensors: By present index, for the sensors that are not new.
        continuous: Maps the continuous actions.
        branches: Map each present discrete branch's choices, and then each removed one's.
    """

    def __init__(
        self,
        old: BehaviorSpec,
        new: BehaviorSpec,
        changed: ChangedEntries,
        find_frame: FrameFinder | None = None,
    ) -> None:
        """Match the sensors by name and kind, and then the renamed ones by shape.

        A sensor is resized where `changed` says, or else `find_frame`, or else at its end.

        Raises:
            CorralError: `changed` does not account for a sensor's change of size.
        """
        self.old = old
        self.new = new
        self.sensors: dict[int, SensorMatch] = {}
        for index, was in sorted(_pair_sensors(old, new).items()):
            before = old.observations[was]
            sensor = new.observations[index]
            (_, old_size), (_, size) = frames_of_pair(before, sensor)
            frame = None
            if size != old_size and (positions := positions_for(changed, sensor, before)):
                frame = _resized_frame(before, sensor, positions)
            elif size != old_size and find_frame:
                frame = find_frame(was, before, sensor)
            self.sensors[index] = _match(before, sensor, was, frame)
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

    @property
    def removed_sensors(self) -> list[ObservationSpec]:
        kept = {match.old_index for match in self.sensors.values()}
        return [each for index, each in enumerate(self.old.observations) if index not in kept]

    def describe(self) -> Iterator[str]:
        """Yield a sentence for each sensor, and one for the actions if they have changed."""
        old = self.old
        new = self.new
        for index, sensor in enumerate(new.observations):
            if (match := self.sensors.get(index)) is None:
                yield f"The sensor {sensor.name!r} is new."
            elif (name := old.observations[match.old_index].name) == sensor.name:
                yield f"The sensor {name!r} {match.description or 'is unchanged'}."
            else:
                rest = f", and {match.description}" if match.description else ""
                yield f"The sensor {sensor.name!r} was {name!r}{rest}."
        for sensor in self.removed_sensors:
            yield f"The sensor {sensor.name!r} is gone, and so is what was learned from it."
        if old.actions != new.actions:
            yield (
                f"It has {new.actions.describe()}, and had {old.actions.describe()}. They are "
                "matched from the first."
            )


def plain_name(sensor: ObservationSpec) -> str:
    """Return a sensor's name without the sizes that Unity puts in it."""
    return _VECTOR_SIZE.sub("", _STACKING.sub("", sensor.name))


def with_stacks(name: str, stacks: int) -> str:
    """Return the name that Unity would give a sensor if it stacked so many observations."""
    return f"StackingSensor_size{stacks}_" * (stacks > 1) + _STACKING.sub("", name)


def frames_of(sensor: ObservationSpec) -> tuple[int, int]:
    """Return the number of stacked observations, and the entries or channels of each."""
    size = sensor.shape[0 if sensor.is_image else -1]
    match = _STACKING.match(sensor.name)
    stacks = int(match[1]) if match and size and size % int(match[1]) == 0 else 1
    return stacks, size // stacks


def frames_of_pair(
    old: ObservationSpec, new: ObservationSpec
) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return `frames_of` each. A name that has changed by itself says nothing about stacking."""
    is_only_renamed = old.shape == new.shape and plain_name(old) != plain_name(new)
    return frames_of(new if is_only_renamed else old), frames_of(new)


def positions_for(changed: ChangedEntries, *sensors: ObservationSpec) -> Collection[int]:
    """Look a sensor up by any of the names that it has had."""
    names = (*(each.name for each in sensors), *map(plain_name, sensors))
    return next((changed[name] for name in names if name in changed), ())


def format_positions(positions: Collection[int]) -> str:
    """Format as `--changed-at` takes them, such as `2-4,7`."""
    runs = groupby(enumerate(sorted(positions)), key=lambda pair: pair[1] - pair[0])
    spans = ([position for _, position in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else f"{span[0]}" for span in spans)


def changed_at_flag(sensor: ObservationSpec, positions: Collection[int]) -> str:
    """Format the flag that says where a sensor has changed, for copying."""
    return command_line(["--changed-at", f"{plain_name(sensor)}:{format_positions(positions)}"])


def _pair_sensors(old: BehaviorSpec, new: BehaviorSpec) -> dict[int, int]:
    """Return each surviving sensor's old index by its new one. Look-alikes keep their order."""
    keys: tuple[Callable[[ObservationSpec], Hashable], ...] = (
        lambda sensor: (sensor.name, sensor.shape),
        lambda sensor: (plain_name(sensor), len(sensor.shape)),
        lambda sensor: sensor.shape,
    )
    pairs: dict[int, int] = {}
    unpaired = dict(enumerate(old.observations))
    for key in keys:
        for index, sensor in enumerate(new.observations):
            alike = (i for i, each in unpaired.items() if key(each) == key(sensor))
            was = next((i for i in alike if unpaired[i].is_flat == sensor.is_flat), None)
            if index not in pairs and was is not None:
                pairs[index] = was
                del unpaired[was]
    return pairs


def _match(
    old: ObservationSpec, new: ObservationSpec, index: int, frame: FrameChange | None
) -> SensorMatch:
    (old_stacks, old_size), (stacks, size) = frames_of_pair(old, new)
    frame = frame or _resized_frame(old, new, None)
    # Unity stacks the oldest observation first, so slots come and go at the front.
    slots = IndexMap.resized(old_stacks, stacks, range(abs(stacks - old_stacks)))
    rows = map(IndexMap.resized, old.shape[:-1], new.shape[:-1]) if new.is_table else ()
    entries = reduce(IndexMap.by, (*rows, slots, frame.entries))

    changes = []
    if size != old_size:
        changes.append(frame.description)
    if stacks != old_stacks:
        changes.append(f"stacks {stacks} observations instead of {old_stacks}")
    if new.is_table and old.shape[:-1] != new.shape[:-1]:
        changes.append(f"has the shape {list(new.shape)} instead of {list(old.shape)}")
    if new.is_image and old.shape[1:] != new.shape[1:]:
        changes.append("has another resolution, so it must be learned again")
    if new.is_goal != old.is_goal:
        changes.append(f"now has the type {'Goal Signal' if new.is_goal else 'Default'}")
    return SensorMatch(index, entries, ", and ".join(changes), size != old_size)


def _resized_frame(
    old: ObservationSpec, new: ObservationSpec, positions: Collection[int] | None
) -> FrameChange:
    (_, old_size), (_, size) = frames_of_pair(old, new)
    if positions and (
        len(positions) != abs(size - old_size) or max(positions) >= max(size, old_size)
    ):
        raise CorralError(
            f"The sensor {new.name!r} has gone from {old_size} entries to {size}, so --changed-at "
            f"must name {abs(size - old_size)} of 0 to {max(size, old_size) - 1}."
        )
    kind = "channels" if new.is_image else "entries"
    where = f"at {format_positions(positions)}" if positions else "assumed to be at the end"
    description = f"went from {old_size} to {size} {kind}, with the difference {where}"
    return FrameChange(IndexMap.resized(old_size, size, positions), description)
