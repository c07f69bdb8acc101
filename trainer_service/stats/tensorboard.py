"""Summaries as TensorBoard event files, under ML-Agents' tags."""

import logging
import os
import socket
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary as Point
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.summary import histogram_raw, hparams, image, scalar, text
from typing_extensions import override

from trainer_service.core.arrays import Array
from trainer_service.core.output.logs import Throttle
from trainer_service.core.stats.run_stats import Summary
from trainer_service.stats.writer import StatsWriter

log = logging.getLogger(__name__)

_HISTOGRAM_BINS = 30
_PREFIX = "events.out.tfevents."


class SummaryDetails(NamedTuple):
    """What goes into the run's files with a summary, but is too bulky for its history."""

    scalars: Mapping[str, float] = {}
    images: Mapping[str, Array] = {}  # bytes, [channels, height, width], by tag


class TensorBoardWriter(StatsWriter):
    """Keeps one event file for each behaviour.

    torch's `SummaryWriter` writes from a thread that dies of a full disk, and ends the run.
    """

    def __init__(self, folder_of: Callable[[str], Path]) -> None:
        self._folder_of = folder_of
        self._throttle = Throttle()
        self._files: dict[str, Path] = {}
        self._unwritten: dict[str, list[Event]] = {}  # kept until the disk has room

    @override
    def begin(self, behavior: str, step: int, settings_yaml: str) -> None:
        settings = text("Hyperparameters", textwrap.indent(settings_yaml, "    "))
        # TensorBoard takes its columns from the first `Experiment` it finds, or else from all runs.
        _experiment, session, _ = hparams(_hparams(yaml.safe_load(settings_yaml) or {}), {})
        events = [Event(step=step, summary=point) for point in (settings, session)]
        if step or any(self._folder_of(behavior).glob(f"{_PREFIX}*")):
            # A killed run's summaries may reach past its checkpoint. A restart event hides them,
            # but TensorBoard's Python loader ignores the first that it reads.
            restart = Event(step=step + 1, session_log=SessionLog(status=SessionLog.START))
            events = [restart, restart, *events]
        self._append(behavior, events)

    @override
    def write(self, summary: Summary, samples: Mapping[str, Sequence[float]]) -> None:
        points = [scalar(tag, value) for tag, value in summary.scalars.items()]
        points += [_histogram(f"{tag}_hist", values) for tag, values in samples.items()]
        self._append(summary.behavior, [Event(step=summary.step, summary=p) for p in points])

    def write_images(self, summary: Summary, images: Mapping[str, Array]) -> None:
        pictures = (image(tag, pixels, dataformats="CHW") for tag, pixels in images.items())
        events = [Event(step=summary.step, summary=each) for each in pictures]
        self._append(summary.behavior, events)

    @override
    def close(self) -> None:
        for behavior in list(self._unwritten):
            self._append(behavior, [])

    def _append(self, behavior: str, new: list[Event]) -> None:
        unwritten = [*self._unwritten.pop(behavior, ()), *new]
        events = unwritten
        path = self._files.pop(behavior, None)
        if path is None or not path.exists():
            name = f"{_PREFIX}{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
            path = self._folder_of(behavior) / name
            events = [Event(file_version="brain.Event:2"), *events]
        try:
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                for event in events:
                    event.wall_time = time.time()
                    RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            self._unwritten[behavior] = unwritten
            # Nothing can be read after half a record, so the next summary starts another file.
            with suppress(OSError):
                if not path.stat().st_size:
                    path.unlink()
            if self._throttle.is_due():
                log.warning("Cannot write to TensorBoard's %s: %s.", path.parent, error.strerror)
        else:
            self._files[behavior] = path


def _hparams(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the settings to compare runs by. Paths and plugins' options must not be published."""
    network = settings.get("network_settings", {})
    chosen = {key: settings.get(key) for key in ("trainer_type", "auto", "time_horizon")}
    chosen |= {
        key: value
        for key, value in settings.get("hyperparameters", {}).items()
        if key.endswith("schedule") or not isinstance(value, str)
    }
    chosen |= network
    chosen |= network.get("memory") or {}
    for name, signal in settings.get("reward_signals", {}).items():
        chosen |= {f"{name}.{key}": signal[key] for key in ("gamma", "strength")}
    return {key: value for key, value in chosen.items() if isinstance(value, str | int | float)}


def _histogram(tag: str, samples: Sequence[float]) -> Point:
    """Merge equal edges, where `np.histogram` would refuse a range with too few floats in it."""
    values = np.array(samples)
    low = values.min()
    high = values.max()
    right_edges = np.unique(np.linspace(low, high, _HISTOGRAM_BINS + 1)[1:])
    counts = np.bincount(np.searchsorted(right_edges, values), minlength=len(right_edges))
    # TensorBoard takes the first bin's left edge from an empty bin before it.
    return histogram_raw(
        tag,
        min=low,
        max=high,
        num=len(values),
        sum=values.sum(),
        sum_squares=values.dot(values),
        bucket_limits=[low, *right_edges],
        bucket_counts=[0, *counts],
    )
