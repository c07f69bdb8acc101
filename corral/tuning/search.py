"""Running a study's trials on Ray Tune. For a local Ray, set `quiet_ray.environment` first."""

import logging
import math
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch
from ray.util.queue import Queue
from typing_extensions import override

from corral.runtime.request import RunRequest
from corral.runtime.signals import StopRequest, catch_signals
from corral.tuning.ranges import Range
from corral.tuning.study import Progress, Study, Trial
from corral.tuning.trial import REPORT_EVERY_PERCENT, run_trial
from trainer_service.core.errors import CorralError
from trainer_service.transport.tokens import without_token

log = logging.getLogger(__name__)

_NAME = "trial name"  # in a trial's configuration, beside its values
_RANDOM_TRIALS = 5  # before Optuna has enough results to go by
_GRACE_PERCENT = 20  # ASHA stops the worse half at 20%, 40% and 80% of the steps.
_CLEAR_ERRORS = 2.0
_OBJECT_STORE_BYTES = 80 << 20


@dataclass(frozen=True, kw_only=True)
class Search:
    """How to run a study.

    Attributes:
        request_for: Makes a trial's run from its name and values.
        parallel: The most trials at once, or None for as many as the cluster has room for.
        ray_folder: For a local Ray, which is otherwise at `ray_address`.
        environ: The user's environment variables, for trials on this machine.
        on_change: Called with a trial that has begun or ended.
    """

    trials: int
    request_for: Callable[[str, Mapping[str, Any]], RunRequest]
    parallel: int | None
    cpus_per_trial: int
    ray_address: str | None
    ray_folder: Path | None
    environ: Mapping[str, str]
    on_change: Callable[[Trial], None]


def run_search(study: Study, search: Search) -> StopRequest:
    """Run the unfinished trials and new ones, until there are enough or until a signal."""
    if (remaining := search.trials - sum(each.state != "unfinished" for each in study.trials)) <= 0:
        return StopRequest()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        _start_ray(search)
        stop = stack.enter_context(catch_signals())  # after Ray, which sets handlers of its own
        scratch = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="corral-tune-", ignore_cleanup_errors=True)
        )
        stopper = _TrialStopper(stop)
        tune.Tuner(
            tune.with_resources(_trainable(search, stopper.flag), {"cpu": search.cpus_per_trial}),
            tune_config=tune.TuneConfig(
                metric="objective",
                mode="max",
                search_alg=_RecordingSearcher(study, search.on_change, stop),
                scheduler=_CautiousASHA(),
                num_samples=remaining,
                max_concurrent_trials=search.parallel,
                trial_dirname_creator=lambda trial: str(trial.trial_id),  # for Windows' paths
            ),
            run_config=tune.RunConfig(
                "tune", scratch, verbose=0, callbacks=[_ErrorRecorder(study), stopper]
            ),
        ).fit()
    return stop


def _trainable(search: Search, stop_flag: Queue) -> Callable[[dict[str, Any]], None]:
    request_for = search.request_for
    folder = Path.cwd()
    users_environ = search.environ if search.ray_folder else None

    def report(progress: Progress) -> None:
        tune.report({"objective": progress.objective, **progress.model_dump()})

    def trainable(config: dict[str, Any]) -> None:
        environ = users_environ or {
            k: v for k, v in without_token(os.environ).items() if k != "RAY_AUTH_TOKEN"
        }
        values = dict(config)
        request = request_for(values.pop(_NAME), values)
        run_trial(request, environ, folder, report, lambda: not stop_flag.empty())

    return trainable


def _start_ray(search: Search) -> None:
    quiet: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
    # A trial that is stopped early has to save, which takes longer than Tune would wait.
    runtime_env = {"env_vars": {"TUNE_FUNCTION_THREAD_TIMEOUT_S": "120"}}
    os.environ |= {
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_DISABLE_SIGINT_HANDLER": "1",
        "RAY_AIR_NEW_OUTPUT": "0",
    }
    if search.ray_folder is None:
        try:
            ray.init(search.ray_address, runtime_env=runtime_env, **quiet)
        except (ConnectionError, ValueError) as error:
            raise CorralError(
                f"Cannot join the Ray cluster at {search.ray_address}: {error}"
            ) from None
        return
    os.environ |= runtime_env["env_vars"]
    ray.init(
        "local",
        include_dashboard=False,
        num_cpus=(search.parallel or 1) * search.cpus_per_trial,
        num_gpus=0,
        object_store_memory=_OBJECT_STORE_BYTES,
        _temp_dir=str(search.ray_folder / "ray"),
        **quiet,
    )


class _CautiousASHA(ASHAScheduler):
    """Spares a trial that is not clearly behind the leader, since early scores are mostly noise."""

    def __init__(self) -> None:
        super().__init__("percent", max_t=100, grace_period=_GRACE_PERCENT, reduction_factor=2)
        self._leaders: dict[int, Progress] = {}  # by stage

    @override
    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if (own := Progress(**result)).is_interrupted:
            return self.STOP
        decision = super().on_trial_result(tune_controller, trial, result)
        stage = own.percent // REPORT_EVERY_PERCENT
        leader = max(own, self._leaders.get(stage, own), key=lambda each: each.objective)
        self._leaders[stage] = leader
        margin = _CLEAR_ERRORS * math.hypot(own.standard_error, leader.standard_error)
        is_spared = own.percent < 100 and leader.objective - own.objective <= margin
        return self.CONTINUE if is_spared else decision


class _RecordingSearcher(OptunaSearch):
    """Optuna's search, which begins with a study's earlier trials and records the new ones."""

    def __init__(self, study: Study, on_change: Callable[[Trial], None], stop: StopRequest) -> None:
        self._stop = stop
        self._unfinished = [each for each in study.trials if each.state == "unfinished"]
        seed = study.seed + len(study.trials)  # A resume must not draw the same values again.
        super().__init__(
            {each.key: _distribution(each) for each in study.ranges},
            metric="objective",
            mode="max",
            points_to_evaluate=[each.values for each in self._unfinished],
            sampler=optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed),
        )
        for each in study.trials:
            if each.progress and each.state in ("finished", "stopped early"):
                self.add_evaluated_point(each.values, each.progress.objective)
        self._study = study
        self._on_change = on_change
        self._running: dict[str, Trial] = {}

    @override
    def suggest(self, trial_id: str) -> Any:
        if self._stop.received:
            return self.FINISHED
        super().suggest(trial_id)
        values = dict(self._ot_trials[trial_id].params)  # Tune's own copy may be nested at slashes.
        if self._unfinished:
            trial = self._unfinished.pop(0)
        else:
            self._study.trials.append(
                trial := Trial(name=f"trial-{len(self._study.trials) + 1}", values=values)
            )
        self._running[trial_id] = trial
        self._on_change(trial)
        return {**trial.values, _NAME: trial.name}

    @override
    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        trial = self._running.pop(trial_id)
        progress = Progress.model_validate(result) if result and not error else None
        if progress and progress.is_interrupted:
            super().on_trial_complete(trial_id, error=True)  # so that Optuna learns nothing from it
            return
        super().on_trial_complete(trial_id, result, error)
        if progress is None:
            trial.state = "failed"
        else:
            trial.progress = progress
            trial.state = "finished" if progress.percent == 100 else "stopped early"
        self._on_change(trial)

    @override
    def save(self, checkpoint_path: str) -> None:
        """Save nothing, since the study is the record."""


class _TrialStopper(tune.Callback):
    """Passes a signal on to the trials. Tune itself would kill them before they had saved."""

    def __init__(self, stop: StopRequest) -> None:
        self._stop = stop
        self._has_told = False
        self.flag = Queue(actor_options={"num_cpus": 0})

    @override
    def on_step_begin(self, iteration: int, trials: Any, **info: Any) -> None:
        if self._stop.received and not self._has_told:
            log.info("Saving and stopping the trials.")
            self.flag.put(True)
            self._has_told = True


class _ErrorRecorder(tune.Callback):
    def __init__(self, study: Study) -> None:
        self._study = study

    @override
    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        (record,) = (each for each in self._study.trials if each.name == trial.config[_NAME])
        trace = Path(trial.error_file).read_text(errors="replace")
        record.error = trace.rpartition(f"{CorralError.__name__}: ")[2].strip()
        log.warning("%s has failed: %s", record.name, record.error)


def _distribution(searched: Range) -> optuna.distributions.BaseDistribution:
    if searched.bounds is None:
        return optuna.distributions.CategoricalDistribution(searched.choices)
    low, high = searched.bounds
    if isinstance(low, int) and isinstance(high, int):
        return optuna.distributions.IntDistribution(low, high, log=searched.is_logarithmic)
    return optuna.distributions.FloatDistribution(low, high, log=searched.is_logarithmic)
