"""What a run shows: log lines everywhere, and a progress bar on a terminal."""

import logging
import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from statistics import pstdev

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from typing_extensions import override

from trainer_service.core.episode_stats import CUMULATIVE_REWARD, ELO, GROUP_REWARD
from trainer_service.core.logs import printable
from trainer_service.core.protocol import Notice
from trainer_service.core.run_stats import BehaviorStats, RunStats, Summary
from trainer_service.stats.writer import StatsWriter

log = logging.getLogger(__name__)

PACKAGES = ("corral", "trainer_service", "workers")


class _LineHandler(logging.Handler):
    """Prints `[LEVEL] text`, to whatever stands in for stdout while a progress bar is shown."""

    def __init__(self, *, to_stderr: bool) -> None:
        super().__init__()
        self._to_stderr = to_stderr

    @override
    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if self._to_stderr else sys.stdout
        try:
            stream.write(printable(f"[{record.levelname}] {self.format(record)}") + "\n")
            stream.flush()
        except OSError:
            # Ctrl-C also kills the `tee` that reads us, and the run still has to save and exit 0.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def show_logs(*, debug: bool = False, to_stderr: bool = False) -> None:
    """Send corral's log lines, and no library's, to standard output.

    Args:
        debug: Include the lowest level.
        to_stderr: Keep standard output for the command's result instead.
    """
    for package in PACKAGES:
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_LineHandler(to_stderr=to_stderr)], False
        logger.setLevel(logging.DEBUG if debug else logging.INFO)


def show_notice(notice: Notice) -> None:
    """Log what a worker in this process has to say.

    Args:
        notice: One line.
    """
    log.log(notice.level, "%s", notice.text)


class Terminal(StatsWriter):
    """Logs each summary as ML-Agents does, and keeps a bar for each behaviour."""

    def __init__(self, *, inference: bool) -> None:
        """Show nothing yet.

        Args:
            inference: Whether the run only plays.
        """
        self._state = "Not Training" if inference else "Training"
        self._inference = inference
        self._tasks: dict[str, TaskID] = {}
        width = shutil.get_terminal_size().columns - 3  # An echoed ^C must not wrap the last bar.
        self._bars = Progress(
            TextColumn("{task.metadata}", markup=False),
            BarColumn(bar_width=None),
            TextColumn("{task.fields[figures]}", markup=False),
            console=Console(
                width=width, highlight=False, markup=False, emoji=False, soft_wrap=True
            ),
            auto_refresh=False,
            transient=True,
            disable=not sys.stdout.isatty(),
        )

    @override
    def write(self, summary: Summary, samples: Mapping[str, Sequence[float]]) -> None:
        outcome = "No episode was completed since last summary."
        if rewards := samples.get(CUMULATIVE_REWARD):
            mean = summary.scalars[CUMULATIVE_REWARD]
            outcome = f"Mean Reward: {mean:.3f}. Std of Reward: {pstdev(rewards):.3f}."
        if GROUP_REWARD in summary.scalars:
            outcome += f" Mean Group Reward: {summary.scalars[GROUP_REWARD]:.3f}."
        elo = f" ELO: {summary.scalars[ELO]:.3f}." if ELO in summary.scalars else ""
        log.info(
            "%s. Step: %d. Time Elapsed: %.3f s. %s %s.%s",
            *(summary.behavior, summary.step, summary.elapsed_s, outcome, self._state, elo),
        )

    @contextmanager
    def progress(self) -> Iterator[None]:
        """Keep the bars at the foot of the screen, if there is a screen."""
        if self._bars.disable:
            yield
        else:
            with self._bars:
                yield

    def show(self, stats: RunStats) -> None:
        """Redraw the bars.

        Args:
            stats: The run as it stands.
        """
        for name, behavior in stats.behaviors.items():
            if name not in self._tasks:
                total = None if self._inference else behavior.max_steps
                self._tasks[name] = self._bars.add_task(printable(name), total=total, figures="")
            self._bars.update(
                self._tasks[name], completed=behavior.step, figures=describe_progress(behavior)
            )
        self._bars.refresh()


def describe_progress(behavior: BehaviorStats) -> str:
    """Put a behaviour's step, rate, time left and reward into one line.

    Args:
        behavior: As it stands.
    """
    figures = [f"step {behavior.step:,}", f"{behavior.steps_per_s:,.0f}/s"]
    if behavior.training and behavior.steps_per_s > 0:
        left_s = (behavior.max_steps - behavior.step) / behavior.steps_per_s
        figures.append(f"{timedelta(seconds=round(min(left_s, 1e9)))} left")
    if behavior.mean_reward is not None:
        figures.append(f"reward {behavior.mean_reward:.4g}")
    if behavior.mean_group_reward is not None:
        figures.append(f"group {behavior.mean_group_reward:.4g}")
    if behavior.elo is not None:
        figures.append(f"ELO {behavior.elo:.0f}")
    return "  ".join(figures)
