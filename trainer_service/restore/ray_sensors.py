"""Working out how a ray sensor has changed, from its sizes and the values that it had.

For each ray Unity sends a flag for each Detectable Tag, a flag for a miss, and the hit fraction,
which is 1 after a miss. There is a middle ray, and equally many on each side of it.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.index_map import NEW, IndexMap
from trainer_service.core.scene_change import (
    FrameChange,
    changed_at_flag,
    frames_of_pair,
    plain_name,
)
from trainer_service.core.specs import ObservationSpec
from trainer_service.restore.entry_statistics import EntryStatistics

_RAY_NAME = re.compile(r"Ray(?![a-z]{2})|Raycast|(?<![A-Za-z])ray|RAY")
_VECTOR_NAME = re.compile(r"VectorSensor|ObservableAttribute|PhysicsBodySensor")
_MAX_RAYS = 101  # The Inspector allows 50 per direction.
_TOLERANCE = 2e-3  # the rounding error that a normaliser's mean may have
_CLEAR_ASYMMETRY = 0.02  # a difference in mean hit fraction between rays that mirror each other
_MAX_OFFERED = 6  # answers that an error lists
_PLAUSIBLE_STEPS = 5  # how far a user may well change one setting at once
_MOSTLY_MISSED = 0.9  # the share of misses above which a ray's hit fraction need not vary


class _Layout(NamedTuple):
    rays: int
    tags: int

    def describe(self) -> str:
        rays = "1 ray" if self.rays == 1 else f"{self.rays} rays"
        tags = "1 tag" if self.tags == 1 else f"{self.tags} tags"
        return f"{rays} and {tags}"


class _Edit(NamedTuple):
    """An edit in the Inspector that would explain a ray sensor's old and new sizes."""

    old: _Layout
    new: _Layout

    @property
    def steps(self) -> int:
        """By how much Rays Per Direction and the number of tags have changed, together."""
        return abs(self.new.rays - self.old.rays) // 2 + abs(self.new.tags - self.old.tags)

    @property
    def is_one_setting(self) -> bool:
        return self.old.rays == self.new.rays or self.old.tags == self.new.tags

    def entries(self, *, is_alternating: bool = True, first_tag: int | None = None) -> IndexMap:
        """Map the entries. Tags were added or removed from `first_tag` on, or else at the end."""
        fewer, more = sorted((self.old.tags, self.new.tags))
        first = fewer if first_tag is None else first_tag
        changed = range(first, first + more - fewer)
        ray = IndexMap.resized(self.old.tags + 2, self.new.tags + 2, changed)
        return _map_rays(self.old.rays, self.new.rays, is_alternating=is_alternating).by(ray)

    def describe(self) -> str:
        return f"went from {self.old.describe()} to {self.new.describe()}"


def find_ray_change(
    statistics: Mapping[int, EntryStatistics],
    old_index: int,
    old: ObservationSpec,
    new: ObservationSpec,
) -> FrameChange | None:
    """Map a resized sensor's entries if it is a ray sensor, and otherwise return None.

    Raises:
        CorralError: Several edits are about as likely. The message gives the flag for each edit.
    """
    name = plain_name(new)
    if len(new.shape) != 1 or _VECTOR_NAME.match(name):
        return None
    old_frames, frames = frames_of_pair(old, new)
    known = statistics.get(old_index)
    has_ray_name = bool(_RAY_NAME.search(name))

    # Any size can be read as one ray with many tags, so that layout needs the name's support.
    old_layouts = [each for each in _layouts(old_frames.size) if each.rays > 1 or has_ray_name]
    fitting = [each for each in old_layouts if known and _fits(each, known)]
    if fitting:
        old_layouts = fitting
    elif known and not has_ray_name:
        return None
    edits = [_Edit(before, now) for before, now in product(old_layouts, _layouts(frames.size))]
    if not edits:
        return None
    edits.sort(key=lambda edit: edit.steps)
    best = edits[0]
    is_surely_ray_sensor = has_ray_name or bool(fitting)
    if not is_surely_ray_sensor and not best.is_one_setting:
        return None

    if not is_surely_ray_sensor or _is_ambiguous(edits, known, fits_values=bool(fitting)):
        raise CorralError(_ask(new, old_frames.size, frames.size, edits))
    if best.new.rays == best.old.rays:
        assumption = "the new tags assumed to be last in Detectable Tags"
    else:
        assumption = "Max Ray Degrees assumed to be the same and Alternating Ray Order to be on"
    return FrameChange(best.entries(), f"{best.describe()}, with {assumption}")


def _is_ambiguous(
    edits: Sequence[_Edit], statistics: EntryStatistics | None, *, fits_values: bool
) -> bool:
    """Whether the user must be asked, because the smallest edit cannot simply be assumed.

    Args:
        edits: Sorted, with the smallest first.
        fits_values: Whether the edits' old layouts are confirmed by the sensor's statistics.
    """
    best, *others = edits
    if not best.is_one_setting:
        return True
    if best.new.tags < best.old.tags:  # Any of the tags may be the one that was removed.
        return True
    for other in others:
        # An edit of one setting is the likelier kind, so it is a rival at up to twice the size.
        rival_steps = 2 * best.steps if other.is_one_setting else best.steps
        if other.steps <= rival_steps:
            return True
    if best.new.rays == best.old.rays:
        return False
    # A few rays with many tags have the same size as many rays with few tags.
    has_plausible_other = any(
        other.is_one_setting and other.steps <= _PLAUSIBLE_STEPS for other in others
    )
    if has_plausible_other and not fits_values:
        return True
    return statistics is not None and _looks_left_to_right(best.old, statistics)


def _layouts(size: int) -> list[_Layout]:
    """List the layouts that have this many entries. The number of rays is always odd."""
    counts = range(1, min(_MAX_RAYS, size // 2) + 1, 2)
    return [_Layout(rays, size // rays - 2) for rays in counts if size % rays == 0]


def _newest_frame(values: Array, layout: _Layout) -> Array:
    """Return a stack's last observation, [rays, tags + 2]. Older observations begin as zeros."""
    return values[-layout.rays * (layout.tags + 2) :].reshape(layout.rays, -1)


def _fits(layout: _Layout, statistics: EntryStatistics) -> bool:
    """Whether a ray sensor of this layout could have given these values."""
    mean = _newest_frame(statistics.mean, layout)
    missed = mean[:, -2]
    fraction = mean[:, -1]
    # The mean of x(1 - x) is zero for a flag, and positive for a value between 0 and 1.
    softness = mean - _newest_frame(statistics.mean_square, layout)
    flag_softness = softness[:, :-1]
    fraction_softness = softness[:, -1]

    flags_are_binary = (abs(flag_softness) < _TOLERANCE).all()
    flags_are_exclusive = (mean[:, :-1].sum(axis=1) < 1 + _TOLERANCE).all()
    fractions_are_in_range = (fraction_softness > -_TOLERANCE).all()
    fractions_cover_misses = (fraction > np.maximum(_TOLERANCE, missed - _TOLERANCE)).all()
    # What hits add to the fraction lies between 0 and 1, and is not a flag of its own.
    hits_are_soft = (fraction_softness > 0.01 * (fraction - missed) - _TOLERANCE / 10).all()
    # Equally likely flags, as of a one-hot vector, pass all of the tests above.
    is_not_one_hot = (fraction_softness > _TOLERANCE).any() or (missed > _MOSTLY_MISSED).all()
    return bool(
        flags_are_binary
        and flags_are_exclusive
        and fractions_are_in_range
        and fractions_cover_misses
        and hits_are_soft
        and is_not_one_hot
    )


def _looks_left_to_right(layout: _Layout, statistics: EntryStatistics) -> bool:
    """Whether the fan's two sides are far more alike if read with Alternating Ray Order off."""
    if layout.rays == 1:
        return False
    fraction = _newest_frame(statistics.mean, layout)[:, -1]
    asymmetry_if_alternating = abs(fraction[1::2] - fraction[2::2]).mean()
    asymmetry_if_in_order = abs(fraction - fraction[::-1])[: layout.rays // 2].mean()
    return bool(asymmetry_if_alternating > max(_CLEAR_ASYMMETRY, 2 * asymmetry_if_in_order))


def _map_rays(old_rays: int, rays: int, *, is_alternating: bool) -> IndexMap:
    """Pair each ray of the sparser fan with the one at the nearest angle in the denser fan."""
    sparse = _places(min(old_rays, rays), is_alternating)
    dense = _places(max(old_rays, rays), is_alternating)
    nearest = np.rint(sparse * dense.max() / max(1, sparse.max()))
    unpaired = np.flatnonzero(~np.isin(dense, nearest))
    return IndexMap.resized(old_rays, rays, unpaired.tolist())


def _places(rays: int, is_alternating: bool) -> Array:
    """Return each ray's place in the fan, counted from the middle: 0, -1, 1, -2, 2 by default."""
    index = np.arange(rays)
    if not is_alternating:
        return index - rays // 2
    distance = (index + 1) // 2
    return np.where(index % 2 == 0, distance, -distance)


def _ask(sensor: ObservationSpec, old_size: int, size: int, edits: Sequence[_Edit]) -> str:
    """Write the error that lists the possible edits, each with its `--changed-at` flag."""
    case_of_flag: dict[str, str] = {}
    for case, entries in _cases(edits):
        added = np.flatnonzero(entries.sources == NEW)
        removed = np.setdiff1d(np.arange(old_size), entries.sources)
        if len(added) and len(removed):  # The flag cannot express both at once.
            continue
        if len(case_of_flag) < _MAX_OFFERED:
            case_of_flag.setdefault(changed_at_flag(sensor, [*added, *removed]), case)
    last_entries = range(min(old_size, size), max(old_size, size))
    flag_if_at_end = changed_at_flag(sensor, last_entries)
    case_of_flag.setdefault(flag_if_at_end, "only its last entries came or went")
    answers = "".join(f"\n  If {case}: {flag}" for flag, case in case_of_flag.items())
    return (
        f"The sensor {sensor.name!r} went from {old_size} to {size} entries, and corral cannot "
        "tell which entries were added or removed. A ray has an entry for each Detectable Tag, "
        f"and two more. Start again with --initialize-from and the flag that is right:{answers}"
    )


def _cases(edits: Sequence[_Edit]) -> Iterator[tuple[str, IndexMap]]:
    """Yield each way in which a plausible edit may have moved the entries, with its description."""
    for edit in edits:
        if edit.steps > max(_PLAUSIBLE_STEPS, 3 * edits[0].steps):
            return
        case = f"it {edit.describe()}"
        if edit.new.tags < edit.old.tags and edit.is_one_setting:
            for tag in range(edit.new.tags + 1):
                yield f"{case}, losing Element {tag}", edit.entries(first_tag=tag)
        else:
            yield case, edit.entries()
            if edit.new.rays != edit.old.rays:
                yield f"{case}, with Alternating Ray Order off", edit.entries(is_alternating=False)
