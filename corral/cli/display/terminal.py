"""What a run shows: log lines everywhere, and a progress bar on a terminal."""

import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from typing_extensions import override

from corral.runtime.run_log import PACKAGES
from corral.runtime.signals import StopRequest
from trainer_service.core.output.logs import printable
from trainer_service.core.output.output_thread import OutputThread
from trainer_service.core.stats.episode_stats import CUMULATIVE_REWARD, ELO, GROUP_REWARD
from trainer_service.core.stats.run_stats import RunStats, Summary
from trainer_service.core.stats.update_stats import REWARD_PER_STEP
from trainer_service.stats.progress import describe_progress
from trainer_service.stats.writer import StatsWriter

log = logging.getLogger(__name__)


_EXIT_TIMEOUT_S = 3.0


class _LineHandler(logging.Handler):
    """Prints `[LEVEL] text`. With an output thread it never blocks, and may drop lines."""

    def __init__(self, *, to_stderr: bool = False, output: OutputThread | None = None) -> None:
        super().__init__()
        self._to_stderr = to_stderr
        self._output = output
        self._dropped = 0

    @override
    def emit(self, record: logging.LogRecord) -> None:
        line = printable(f"[{record.levelname}] {self.format(record)}")
        if self._output is None:
            self._print(line)
        elif self._output.is_full:
            self._dropped += 1
        else:
            if self._dropped:
                warning = (
                    f"[WARNING] {self._dropped:,} lines were left out while nothing read them."
                )
                line = f"{warning}\n{line}"
                self._dropped = 0
            self._output.post(self._print, line)

    def _print(self, line: str) -> None:
        stream = sys.stderr if self._to_stderr else sys.stdout  # rich replaces these for its bars.
        try:
            print(line, file=stream, flush=True)
        except OSError:
            # Ctrl-C also kills the `tee` that reads us, and the run still has to save and exit 0.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def show_logs(*, debug: bool = False, to_stderr: bool = False) -> None:
    """Print corral's log lines, and no library's. `to_stderr` keeps stdout for a result."""
    _set_handler(_LineHandler(to_stderr=to_stderr))
    for package in PACKAGES:
        logging.getLogger(package).setLevel(logging.DEBUG if debug else logging.INFO)


@contextmanager
def printing_in_background(stop: StopRequest) -> Iterator[OutputThread]:
    """Keep a run going while nobody reads stdout, as under `| less`, Ctrl-S or a stalled ssh.

    If stdout is still stalled at the end, this exits the process, which would otherwise hang in
    Python's final flush.
    """
    output = OutputThread("terminal")
    error = None
    _set_handler(_LineHandler(output=output))
    try:
        yield output
    except Exception as raised:
        error = raised
        raise
    finally:
        if not output.close(_EXIT_TIMEOUT_S):
            text = f"Error: {error}" if error else "The last lines were not read, and are left out."
            (stderr := OutputThread("stderr")).post(os.write, 2, f"{printable(text)}\n".encode())
            stderr.close(timeout_s=1.0)
            os._exit(1 if error else stop.exit_code)
        _set_handler(_LineHandler())


def _set_handler(handler: logging.Handler) -> None:
    for logger in map(logging.getLogger, PACKAGES):
        logger.handlers = [handler]
        logger.propagate = False


class Terminal(StatsWriter):
    """Logs each summary as ML-Agents does, and keeps a bar for each behaviour."""

    def __init__(self, output: OutputThread, *, inference: bool) -> None:
        self._state = "Not Training" if inference else "Training"
        self._output = output
        self._inference = inference
        self._tasks: dict[str, TaskID] = {}
        width = shutil.get_terminal_size().columns - 3  # An echoed ^C must not wrap the last bar.
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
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
            outcome = f"Mean Reward: {mean:.3f}. Std of Reward: {np.std(rewards):.3f}."
        elif REWARD_PER_STEP in summary.scalars:
            outcome += f" Reward per step: {summary.scalars[REWARD_PER_STEP]:.3g}."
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
        self._post(self._bars.start)
        try:
            yield
        finally:
            self._post(self._bars.stop)

    def show(self, stats: RunStats) -> None:
        """Redraw the bars, unless the terminal is still behind."""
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
                total = None if self._inference else behavior.max_steps
                self._tasks[name] = self._bars.add_task(printable(name), total=total, figures="")
            self._bars.update(
                self._tasks[name], completed=behavior.step, figures=describe_progress(behavior)
            )
        self._bars.refresh()
