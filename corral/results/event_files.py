"""The curves in TensorBoard's event files, which are all that ML-Agents keeps of them."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from corral.results.curves import Curve
from trainer_service.core.errors import CorralError
from trainer_service.core.output.commands import command_line

MAX_BYTES = 128 << 20  # of one run. TensorBoard's loader reads about 10 MB a second.

_Key = tuple[str, str]  # a behaviour and a tag
_Point = tuple[int, float, float]  # the step, the seconds and the value


class EventCurves:
    """Curves by behaviour and tag, which are read again only when a file has changed."""

    def __init__(self, only_tags: Collection[str] | None = None) -> None:
        self._only_tags = only_tags
        self._by_key: dict[_Key, Curve] = {}
        self._sizes: dict[Path, int] = {}

    def read(self, files: Mapping[str, Sequence[Path]]) -> dict[_Key, Curve]:
        """Read each behaviour's files, given oldest first, or raise `CorralError`."""
        try:
            sizes = {path: path.stat().st_size for paths in files.values() for path in paths}
            if sum(sizes.values()) > MAX_BYTES:
                run_folder = next(iter(sizes)).parents[1]
                command = command_line(["tensorboard", "--logdir", run_folder])
                raise CorralError(
                    f"The run's event files have over {MAX_BYTES >> 20} MiB, which is too much for "
                    f"this page. Open them with `{command}`."
                )
            if sizes != self._sizes:
                self._by_key = {
                    (behavior, tag): Curve.of_points(points)
                    for behavior, paths in files.items()
                    for tag, points in self._read_behavior(paths).items()
                }
                self._sizes = sizes
        except OSError as error:
            raise CorralError(f"Cannot read {error.filename}: {error.strerror}.") from None
        return self._by_key

    def _read_behavior(self, paths: Sequence[Path]) -> dict[str, list[_Point]]:
        points: dict[str, list[_Point]] = defaultdict(list)
        elapsed_s = 0.0
        for path in paths:
            earlier_s = elapsed_s  # The time between two sessions does not count.
            for tag, (step, seconds, value) in _read_scalars(path):
                elapsed_s = earlier_s + seconds
                if self._only_tags is None or tag in self._only_tags:
                    own = points[tag]
                    while own and own[-1][0] >= step:  # A resume has gone back to a checkpoint.
                        own.pop()
                    own.append((step, elapsed_s, value))
        return points


def join_curves(events: Mapping[_Key, Curve], own: Mapping[_Key, Curve]) -> dict[_Key, Curve]:
    """Extend corral's curves by the steps that ML-Agents trained before or after them."""
    joined = {**events, **own}
    for key in events.keys() & own.keys():
        theirs = events[key]
        ours = own[key]
        before = theirs.select(theirs.steps < ours.steps[0])
        after = theirs.select(theirs.steps > ours.steps[-1])
        # Each trainer counts only its own time.
        middle = ours._replace(seconds=ours.seconds + before.seconds.max(initial=0.0))
        after = after._replace(seconds=after.seconds + ours.seconds[-1])
        joined[key] = Curve.joined(before, middle, after)
    return joined


def _read_scalars(path: Path) -> Iterator[tuple[str, _Point]]:
    """Yield a file's scalars by tag, up to its end or to the first damaged record."""
    # Deferred, since it takes most of a second and few folders need it.
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    began_s = None
    # The loader allocates whatever length a record claims to have.
    with suppress(DecodeError, MemoryError, OverflowError):
        for event in LegacyEventFileLoader(str(path)).Load():
            if began_s is None:
                began_s = event.wall_time
            seconds = event.wall_time - began_s
            for each in event.summary.value:
                if each.HasField("simple_value") and math.isfinite(each.simple_value + seconds):
                    yield each.tag, (event.step, seconds, each.simple_value)
