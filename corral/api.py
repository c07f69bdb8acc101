"""Training and evaluating from Python."""

import atexit
import gc
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack

from corral.notebook import make_progress_display
from corral.runtime.launch import launch
from corral.runtime.options.table import PlayerOptions, TrainOptions
from corral.runtime.options.values import overrides
from corral.runtime.request import Config, RunRequest
from corral.runtime.resolution import resolve_run_spec
from corral.runtime.run_process import RunProcess
from corral.runtime.signals import catch_signals
from corral.runtime.spec import RunSpec
from trainer_service.core.errors import CorralError
from trainer_service.core.stats.run_stats import RunStats, Summary
from trainer_service.runs.stored_run import StoredRun

if TYPE_CHECKING:
    from corral.evaluation.scores import Evaluation


@dataclass(frozen=True, kw_only=True)
class Result:
    """The outputs of a finished run.

    Attributes:
        folder: The run's results folder.
        models: The ONNX file of each behaviour.
        best_models: The ONNX file of each behaviour's best policy, kept from its first score on.
        stats: The final statistics, with the history of summaries.
    """

    folder: Path
    models: dict[str, Path]
    best_models: dict[str, Path]
    stats: RunStats


class Run:
    """A run that `start` has begun. Leaving a `with` block stops it, and so does Python's exit.

    Attributes:
        folder: The run's results folder, which `corral.Client` takes in order to steer it.
    """

    def __init__(self, request: RunRequest) -> None:
        self._spec = resolve_run_spec(request, os.environ)  # Raises for a mistake at once.
        checkpoints = self._spec.settings.checkpoint_settings
        self._results_dir = checkpoints.results_dir.absolute()
        self.folder = StoredRun.named(self._results_dir, checkpoints.run_id).path
        self._process = RunProcess(request, os.environ, show=make_progress_display())
        atexit.register(self._end)

    @property
    def is_running(self) -> bool:
        return not self._process.is_over

    def stats(self) -> RunStats:
        """Return the latest statistics, with the history. The first call waits for the learner.

        Raises:
            CorralError: The run has failed.
        """
        process = self._process
        process.wait_until(lambda: process.stats)
        process.check()
        assert process.stats is not None
        return replace(process.stats, history=list(process.summaries))

    def summaries(self) -> Iterator[Summary]:
        """Yield every summary, waiting for each new one, until the run ends.

        Raises:
            CorralError: The run has failed.
        """
        process = self._process
        count = 0
        while process.wait_until(lambda: len(process.summaries) > count):  # noqa: B023
            if count == len(process.summaries):
                process.check()
                return
            yield process.summaries[count]
            count += 1

    def wait(self, timeout_s: float | None = None) -> Result:
        """Wait for the run's end. Ctrl-C only ends the wait.

        Raises:
            TimeoutError: The run goes on.
            CorralError: The run has failed. Training progress so far is saved.
        """
        if not self._process.wait_until(lambda: False, timeout_s):
            raise TimeoutError(f"The run in {self.folder} is still going.")
        atexit.unregister(self._end)
        return _result(self._spec, self._results_dir, self.stats())

    def stop(self) -> Result:
        """Save the run, end it, and return as `wait` does."""
        self._process.request_stop()
        return self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_details: object) -> None:
        self._end()
        if error_type is None:
            self._process.check()

    def _end(self) -> None:
        self._process.request_stop()
        self._process.wait_until(lambda: False)
        atexit.unregister(self._end)


def start(config: Config = None, **flags: Unpack[TrainOptions]) -> Run:
    """Begin what `train` would do, in a process of its own, and return at once.

    Raises:
        CorralError: The configuration or a flag is invalid.
    """
    return Run(RunRequest.from_keywords(config, flags))


def train(config: Config = None, **flags: Unpack[TrainOptions]) -> Result:
    """Train as `corral train` does, with output sent to `logging` instead of the terminal.

    A signal such as Ctrl-C takes its usual effect once the run has been saved.

    Args:
        config: An ML-Agents YAML file, or a dict of its content.
        **flags: The command's flags, with underscores: `env="Game"`, `num_envs=4`, `force=True`,
            `env_args=["--level", "2"]`, `set={"behaviors.Ball.max_steps": 1e6}`. None and False
            leave a flag out, except that `auto=False` is `--no-auto`.

    Raises:
        CorralError: The run could not start or continue. Training progress so far is saved.
    """
    spec = resolve_run_spec(RunRequest.from_keywords(config, flags), os.environ)
    show = make_progress_display()
    with catch_signals() as stop:
        stats = launch(spec, stop, show)
    show(stats)
    gc.collect()  # Frees the run's threads, networks and GPU memory before a sweep's next run.
    if stop.received is not None:
        signal.raise_signal(stop.received)
    return _result(spec, spec.settings.checkpoint_settings.results_dir.absolute(), stats)


def evaluate(
    *models: str | os.PathLike[str],
    episodes: int = 100,
    best: bool = False,
    deterministic: bool = False,
    mean_actions: bool | None = None,
    sweep: Mapping[str, Sequence[float]] | None = None,
    time_limit: float | None = None,
    **flags: Unpack[PlayerOptions],
) -> "list[Evaluation]":
    """Play models as `corral evaluate` does, and return a result for each team of each behaviour.

    Args:
        models: Runs' folders, ONNX files, checkpoints, or `Behavior=FILE`. Models for the same
            behaviour take turns, and each has its own results.
        sweep: Values by environment parameter. Each combination has its own results.
        time_limit: The seconds after which the evaluation fails.

    Raises:
        CorralError: The models do not fit the scene, or a fault of the scene has left no score.
    """
    # Deferred, since these import ONNX Runtime.
    from corral.evaluation.comparing import play_rounds
    from corral.evaluation.session import EvaluationRequest, Session

    if unknown := flags.keys() - PlayerOptions.__optional_keys__:
        raise CorralError(f"evaluate has no option {min(unknown)}.")
    if not models or episodes < 1:
        raise CorralError("evaluate needs a model, and at least one episode.")
    parsed = RunRequest.from_keywords(None, flags)
    request = EvaluationRequest(
        sources=[os.fspath(model) for model in models],
        episodes=episodes,
        best=best,
        deterministic=deterministic,
        mean_actions=mean_actions,
        sweep=sweep or {},
        time_limit_s=time_limit,
        flags=overrides(parsed.options),
        assignments=parsed.assignments,
        environ=os.environ,
    )
    session = Session(request)
    try:
        with session.running():
            rounds, _ = play_rounds(session)
    finally:
        has_started_players = hasattr(session, "players")
        if has_started_players and session.players.stop.received:
            signal.raise_signal(session.players.stop.received)
    faults = rounds[-1][0].faults
    if faults and not any(each.reward for each in rounds[-1]):
        raise CorralError(" ".join(faults))
    return [each for results in rounds for each in results]


def _result(spec: RunSpec, results_dir: Path, stats: RunStats) -> Result:
    run_id = stats.run_id if spec.stay_open else spec.settings.checkpoint_settings.run_id
    run = StoredRun.named(results_dir, run_id)

    def trained_models(*, best: bool) -> dict[str, Path]:
        models = run.models(best=best)
        return {name: path for name, path in models.items() if name in stats.behaviors}

    return Result(
        folder=run.path,
        models=trained_models(best=False),
        best_models=trained_models(best=True),
        stats=stats,
    )
