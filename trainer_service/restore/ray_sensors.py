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
_TOLERANCE = 2e-3  # of a mean, for a normaliser's rounding
_CLEAR_ASYMMETRY = 0.02  # of the mean hit fraction of two rays that should mirror each other
_MAX_OFFERED = 6
_PLAUSIBLE_STEPS = 5  # by which someone may well change one setting at once
_MOSTLY = 0.9


class _Layout(NamedTuple):
    rays: int
    tags: int

    def describe(self) -> str:
        return (
            f"{self.rays} ray{'s' * (self.rays != 1)} and {self.tags} tag{'s' * (self.tags != 1)}"
        )


class _Edit(NamedTuple):
    """One explanation of a ray sensor's two sizes."""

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
        """Map the entries, with tags that have come or gone from `first_tag`, or at the end."""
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
        CorralError: Several changes are about as likely. It has the `--changed-at` for each.
    """
    name = plain_name(new)
    if len(new.shape) != 1 or _VECTOR_NAME.match(name):
        return None
    (_, old_size), (_, size) = frames_of_pair(old, new)
    known = statistics.get(old_index)
    is_named_so = bool(_RAY_NAME.search(name))
    layouts = [each for each in _layouts(old_size) if each.rays > 1 or is_named_so]
    fitting = [each for each in layouts if known and _fits(each, known)]
    if fitting or (known and not is_named_so):
        layouts = fitting
    edits = sorted(map(_Edit._make, product(layouts, _layouts(size))), key=lambda each: each.steps)
    is_certain = is_named_so or bool(fitting)
    if not edits or not (is_certain or edits[0].is_one_setting):
        return None

    best, *others = edits
    has_lost_tag = best.new.tags < best.old.tags
    has_other_rays = best.new.rays != best.old.rays
    has_rival = any(each.steps <= best.steps * (1 + each.is_one_setting) for each in others)
    if has_other_rays and not fitting:  # A few rays with many tags have the size of many with few.
        has_rival |= any(each.is_one_setting and each.steps <= _PLAUSIBLE_STEPS for each in others)
    has_other_order = has_other_rays and known and _looks_left_to_right(best.old, known)
    if has_rival or has_lost_tag or has_other_order or not (is_certain and best.is_one_setting):
        raise CorralError(_ask(new, old_size, size, edits))
    assumption = "the new tags assumed to be last in Detectable Tags"
    if has_other_rays:
        assumption = "Max Ray Degrees assumed to be the same and Alternating Ray Order to be on"
    return FrameChange(best.entries(), f"{best.describe()}, with {assumption}")


def _layouts(size: int) -> list[_Layout]:
    counts = range(1, min(_MAX_RAYS, size // 2) + 1, 2)
    return [_Layout(rays, size // rays - 2) for rays in counts if size % rays == 0]


def _newest_frame(values: Array, layout: _Layout) -> Array:
    """Return [rays, tags + 2] of a stack's last observation. The others begin as zeros."""
    return values[-layout.rays * (layout.tags + 2) :].reshape(layout.rays, -1)


def _fits(layout: _Layout, statistics: EntryStatistics) -> bool:
    """Whether a ray sensor of this layout could have given these values."""
    mean = _newest_frame(statistics.mean, layout)
    # The mean of x(1 - x) is zero for a flag, and positive for a fraction.
    between = mean - _newest_frame(statistics.mean_square, layout)
    missed = mean[:, -2]
    fraction = mean[:, -1]
    return bool(
        (abs(between[:, :-1]) < _TOLERANCE).all()
        and (between[:, -1] > -_TOLERANCE).all()
        and (mean[:, :-1].sum(axis=1) < 1 + _TOLERANCE).all()
        and (fraction > np.maximum(_TOLERANCE, missed - _TOLERANCE)).all()
        # What hits add to the fraction lies between 0 and 1, and is not a flag of its own.
        and (between[:, -1] > 0.01 * (fraction - missed) - _TOLERANCE / 10).all()
        # Equally likely flags, as of a one-hot vector, meet all of the above.
        and ((between[:, -1] > _TOLERANCE).any() or (missed > _MOSTLY).all())
    )


def _looks_left_to_right(layout: _Layout, statistics: EntryStatistics) -> bool:
    """Whether the rays are far more alike on both sides if Alternating Ray Order is off."""
    if layout.rays == 1:
        return False
    fraction = _newest_frame(statistics.mean, layout)[:, -1]
    if_alternating = abs(fraction[1::2] - fraction[2::2]).mean()
    if_in_order = abs(fraction - fraction[::-1])[: layout.rays // 2].mean()
    return bool(if_alternating > max(_CLEAR_ASYMMETRY, 2 * if_in_order))


def _map_rays(old_rays: int, rays: int, *, is_alternating: bool) -> IndexMap:
    """Pair each ray of the sparser fan with the one at the nearest angle in the denser fan."""
    sparse, dense = (_places(each, is_alternating) for each in sorted((old_rays, rays)))
    nearest = np.rint(sparse * dense.max() / max(1, sparse.max()))
    return IndexMap.resized(old_rays, rays, np.flatnonzero(~np.isin(dense, nearest)).tolist())


def _places(rays: int, is_alternating: bool) -> Array:
    """Return each ray's place in the fan, counted from the middle: 0, -1, 1, -2, 2 by default."""
    index = np.arange(rays)
    return (index + 1) // 2 * (-1) ** index if is_alternating else index - rays // 2


def _ask(sensor: ObservationSpec, old_size: int, size: int, edits: Sequence[_Edit]) -> str:
    answers: dict[str, str] = {}  # the case, by its flag
    for case, entries in _cases(edits):
        added = np.flatnonzero(entries.sources == NEW)
        removed = np.setdiff1d(np.arange(old_size), entries.sources)
        if len(answers) < _MAX_OFFERED and not (len(added) and len(removed)):
            answers.setdefault(changed_at_flag(sensor, [*added, *removed]), case)
    at_end = changed_at_flag(sensor, range(*sorted((old_size, size))))
    answers.setdefault(at_end, "only its last entries came or went")
    return (
        f"The sensor {sensor.name!r} went from {old_size} to {size} entries, and corral cannot "
        "tell which came or went. A ray has an entry for each Detectable Tag, and two more. Start "
        "again with --initialize-from and the flag that is right:"
    ) + "".join(f"\n  If {case}: {flag}" for flag, case in answers.items())


def _cases(edits: Sequence[_Edit]) -> Iterator[tuple[str, IndexMap]]:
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
