"""The one way to run a `RunSpec`, for the commands and for Python."""

from collections.abc import Callable, Sequence

from corral.runtime.editor.loop import run_editor_loop
from corral.runtime.run import run_training
from corral.runtime.signals import StopRequest
from corral.runtime.spec import RunSpec
from trainer_service.core.stats.run_stats import RunStats
from trainer_service.stats.writer import StatsWriter


def launch(
    spec: RunSpec,
    stop: StopRequest,
    show: Callable[[RunStats], None],
    writers: Sequence[StatsWriter] = (),
) -> RunStats:
    """Train one run, or under `--stay-open` a series of runs, and return the last statistics.

    `run_training` describes the arguments and the errors.
    """
    if spec.stay_open:
        return run_editor_loop(spec, stop, writers, show)
    return run_training(spec, stop, writers, show)
