"""What a training run shows: a log line for each summary, and progress bars on a terminal."""

import logging
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from typing_extensions import override

from trainer_service.core.output.logs import printable
from trainer_service.core.output.output_thread import OutputThread
from trainer_service.core.stats.episode_stats import (
    CUMULATIVE_REWARD,
    ELO,
    GROUP_REWARD,
    WIN_RATE,
    is_own_tag,
)
from trainer_service.core.stats.run_stats import RunStats, Summary
from trainer_service.core.stats.update_stats import REWARD_PER_STEP
from trainer_service.stats.progress import describe_progress
from trainer_service.stats.writer import StatsWriter

log = logging.getLogger(__name__)

_MAX_SCENE_STATS = 12


class Terminal(StatsWriter):
    """Logs each summary as ML-Agents does, and keeps a bar for each behaviour."""

    def __init__(self, output: OutputThread, *, inference: bool) -> None:
        self._output = output
        self._inference = inference
        self._tasks: dict[str, TaskID] = {}
        width = shutil.get_terminal_size().columns - 3  # An echoed ^C must not wrap the last bar.
        console = Console(width=width, highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=None),
            TextColumn("{task.fields[figures]}", markup=False),
            console=console,
            auto_refresh=False,
            transient=True,
            disable=not sys.stdout.isatty(),
        )

    @override
    def write(self, summary: Summary, samples: Mapping[str, Sequence[float]]) -> None:
        sentences = [
            f"{summary.behavior}.",
            f"Step: {summary.step}.",
            f"Time Elapsed: {summary.elapsed_s:.3f} s.",
            *_describe_rewards(summary, samples),
            "Not Training." if self._inference else "Training.",
        ]
        if ELO in summary.scalars:
            sentences.append(f"ELO: {summary.scalars[ELO]:.3f}.")
        for tag, share in summary.scalars.items():
            if tag.startswith(WIN_RATE):
                sentences.append(f"Against {tag.removeprefix(WIN_RATE)}: {share:.0%}.")
        log.info("%s", " ".join(sentences))
        tags = sorted(tag for tag in summary.scalars if not is_own_tag(tag))
        figures = [f"{tag}: {summary.scalars[tag]:.4g}." for tag in tags[:_MAX_SCENE_STATS]]
        if len(tags) > len(figures):
            figures.append(f"And {len(tags) - len(figures):,} more.")
        if figures:
            log.info("%s. %s", summary.behavior, " ".join(figures))

    @contextmanager
    def progress(self) -> Iterator[None]:
        """Keep the progress bars below the log lines, if stdout is a terminal."""
        self._post(self._bars.start)
        try:
            yield
        finally:
            self._post(self._bars.stop)

    def show(self, stats: RunStats) -> None:
        """Redraw the bars, unless earlier output is still waiting to be printed."""
        if self._output.is_idle:
            self._post(partial(self._update_bars, stats))

    def _post(self, change: Callable[[], None]) -> None:
        def render() -> None:
            with suppress(OSError):  # The terminal has closed.
                change()

        if not self._bars.disable:
            self._output.post(render)

    def _update_bars(self, stats: RunStats) -> None:
        for name, behavior in stats.behaviors.items():
            if name not in self._tasks:
                self._tasks[name] = self._bars.add_task(printable(name), total=None, figures="")
            self._bars.update(
                self._tasks[name],
                total=None if self._inference else behavior.max_steps,
                completed=behavior.step,
                figures=describe_progress(behavior),
            )
        self._bars.refresh()


def _describe_rewards(summary: Summary, samples: Mapping[str, Sequence[float]]) -> Iterator[str]:
    scalars = summary.scalars
    if rewards := samples.get(CUMULATIVE_REWARD):
        yield f"Mean Reward: {scalars[CUMULATIVE_REWARD]:.3f}."
        yield f"Std of Reward: {np.std(rewards):.3f}."
    else:
        yield "No episode was completed since last summary."
        if REWARD_PER_STEP in scalars:
            yield f"Reward per step: {scalars[REWARD_PER_STEP]:.3g}."
    if GROUP_REWARD in scalars:
        yield f"Mean Group Reward: {scalars[GROUP_REWARD]:.3f}."
