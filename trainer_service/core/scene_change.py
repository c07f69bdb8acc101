"""Matching a behaviour's sensors and actions with those that it had in an earlier scene."""

import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from functools import reduce
from itertools import zip_longest
from typing import NamedTuple

from trainer_service.core.errors import CorralError
from trainer_service.core.index_map import IndexMap
from trainer_service.core.output.commands import command_line
from trainer_service.core.specs import BehaviorSpec, ObservationSpec

ChangedEntries = Mapping[str, Collection[int]]
"""By sensor name, the positions at which entries were added or removed."""

_STACKING = re.compile(r"StackingSensor_size([1-9]\d{0,8})_")
_VECTOR_SIZE = re.compile(r"_size\d+")


class Stacking(NamedTuple):
    """How many observations a sensor stacks, and the entries or channels of each observation."""

    stacks: int
    size: int


class FrameChange(NamedTuple):
    """How one observation of a stack was resized. The description follows a sensor's name."""

    entries: IndexMap
    description: str


FrameFinder = Callable[[int, ObservationSpec, ObservationSpec], FrameChange | None]
"""Takes a resized sensor's old index, old spec and new spec, and returns its change if known."""


class SensorMatch(NamedTuple):
    """What a sensor was in the earlier scene.

    Attributes:
        old_index: The sensor's place among the earlier sensors.
        entries: Maps a vector's or table's values, an entity's features, or an image's channels.
        description: How the sensor has changed. It is empty if the sensor is the same.
        is_resized: Whether each of the sensor's stacked observations has another size.
    """

    old_index: int
    entries: IndexMap
    description: str
    is_resized: bool


class SceneChange:
    """How a behaviour's sensors and actions differ from those of an earlier scene.

    Attributes:
        sensors: The match of each sensor that is not new, by the sensor's present index.
        continuous: Maps the continuous actions.
        branches: Map the choices of each discrete branch. Removed branches come last.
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
        for index, old_index in sorted(_pair_sensors(old, new).items()):
            before = old.observations[old_index]
            sensor = new.observations[index]
            old_frames, frames = frames_of_pair(before, sensor)
            frame = None
            if frames.size != old_frames.size:
                if positions := positions_for(changed, sensor, before):
                    frame = _resized_frame(before, sensor, positions)
                elif find_frame:
                    frame = find_frame(old_index, before, sensor)
            self.sensors[index] = _match(before, sensor, old_index, frame)
        self.continuous = IndexMap.resized(old.actions.continuous_size, new.actions.continuous_size)
        sizes = zip_longest(old.actions.branch_sizes, new.actions.branch_sizes, fillvalue=0)
        self.branches = [IndexMap.resized(*pair) for pair in sizes]

    @property
    def is_empty(self) -> bool:
        """Whether the old weights can be used as they are. Sensors may have been renamed."""
        is_in_place = all(
            match.old_index == index and not match.description
            for index, match in self.sensors.items()
        )
        has_same_sensors = (
            len(self.sensors) == len(self.old.observations) == len(self.new.observations)
        )
        return is_in_place and has_same_sensors and self.old.actions == self.new.actions

    @property
    def removed_sensors(self) -> list[ObservationSpec]:
        kept = {match.old_index for match in self.sensors.values()}
        return [each for index, each in enumerate(self.old.observations) if index not in kept]

    def describe(self) -> Iterator[str]:
        """Yield a sentence for each sensor, and one for the actions if they have changed."""
        old = self.old
        new = self.new
        for index, sensor in enumerate(new.observations):
            match = self.sensors.get(index)
            if match is None:
                yield f"The sensor {sensor.name!r} is new."
                continue
            old_name = old.observations[match.old_index].name
            if old_name == sensor.name:
                yield f"The sensor {sensor.name!r} {match.description or 'is unchanged'}."
            else:
                rest = f", and {match.description}" if match.description else ""
                yield f"The sensor {sensor.name!r} was {old_name!r}{rest}."
        for sensor in self.removed_sensors:
            yield f"The sensor {sensor.name!r} is gone, and so is what was learned from it."
        if old.actions != new.actions:
            yield (
                f"The agent has {new.actions.describe()}, and had {old.actions.describe()}. "
                "Old and new actions are matched in order, from the first."
            )


def plain_name(sensor: ObservationSpec) -> str:
    """Return a sensor's name without the sizes that Unity puts in it."""
    return _VECTOR_SIZE.sub("", _STACKING.sub("", sensor.name))


def with_stacks(name: str, stacks: int) -> str:
    """Return the name that Unity would give a sensor if it stacked so many observations."""
    unstacked = _STACKING.sub("", name)
    return f"StackingSensor_size{stacks}_{unstacked}" if stacks > 1 else unstacked


def frames_of(sensor: ObservationSpec) -> Stacking:
    """Read a sensor's stacking from its name, if its size agrees with the name."""
    total = sensor.shape[0 if sensor.is_image else -1]
    match = _STACKING.match(sensor.name)
    stacks = int(match[1]) if match else 1
    if total == 0 or total % stacks != 0:
        stacks = 1
    return Stacking(stacks, total // stacks)


def frames_of_pair(old: ObservationSpec, new: ObservationSpec) -> tuple[Stacking, Stacking]:
    """Return a sensor's old and new stacking. A mere renaming does not change it."""
    is_only_renamed = old.shape == new.shape and plain_name(old) != plain_name(new)
    return frames_of(new if is_only_renamed else old), frames_of(new)


def positions_for(changed: ChangedEntries, *sensors: ObservationSpec) -> Collection[int]:
    """Return the positions that `changed` gives for a sensor, under any name that it has had."""
    names = (*(each.name for each in sensors), *map(plain_name, sensors))
    return next((changed[name] for name in names if name in changed), ())


def format_positions(positions: Collection[int]) -> str:
    """Format positions as `--changed-at` takes them, such as `2-4,7`."""
    spans: list[list[int]] = []
    for position in sorted(positions):
        if spans and position == spans[-1][-1] + 1:
            spans[-1].append(position)
        else:
            spans.append([position])
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else f"{span[0]}" for span in spans)


def changed_at_flag(sensor: ObservationSpec, positions: Collection[int]) -> str:
    """Format the flag that says where a sensor has changed, for copying."""
    return command_line(["--changed-at", f"{plain_name(sensor)}:{format_positions(positions)}"])


def _pair_sensors(old: BehaviorSpec, new: BehaviorSpec) -> dict[int, int]:
    """Return each remaining sensor's old index by its new index. Equal sensors keep their order."""
    # Sensors are paired by the strictest key first.
    keys: tuple[Callable[[ObservationSpec], Hashable], ...] = (
        lambda sensor: (sensor.name, sensor.shape),
        lambda sensor: (plain_name(sensor), len(sensor.shape)),
        lambda sensor: sensor.shape,
    )
    pairs: dict[int, int] = {}
    unpaired = dict(enumerate(old.observations))
    for key in keys:
        for index, sensor in enumerate(new.observations):
            if index in pairs:
                continue
            alike = [
                old_index
                for old_index, candidate in unpaired.items()
                if key(candidate) == key(sensor) and candidate.is_flat == sensor.is_flat
            ]
            if alike:
                pairs[index] = alike[0]
                del unpaired[alike[0]]
    return pairs


def _match(
    old: ObservationSpec, new: ObservationSpec, index: int, frame: FrameChange | None
) -> SensorMatch:
    old_frames, frames = frames_of_pair(old, new)
    old_stacks, old_size = old_frames
    stacks, size = frames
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
    old_frames, frames = frames_of_pair(old, new)
    old_size = old_frames.size
    size = frames.size
    difference = abs(size - old_size)
    last = max(size, old_size) - 1
    if positions and (len(positions) != difference or max(positions) > last):
        raise CorralError(
            f"The sensor {new.name!r} has gone from {old_size} entries to {size}, so --changed-at "
            f"must name {difference} of the positions 0 to {last}."
        )
    kind = "channels" if new.is_image else "entries"
    where = f"at {format_positions(positions)}" if positions else "assumed to be at the end"
    description = f"went from {old_size} to {size} {kind}, with the difference {where}"
    return FrameChange(IndexMap.resized(old_size, size, positions), description)
