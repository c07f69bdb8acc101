"""What every kind of evaluation shares: its request, its players, its time limit and progress."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from corral.evaluation.models import (
    ModelFile,
    ModelLoader,
    ModelSet,
    find_model_files,
    with_frozen_models,
)
from corral.runtime.playing import AnswerTick, Players, running_players
from trainer_service.config.live_names import suggest_name
from trainer_service.config.loading import Flags, load_configuration
from trainer_service.config.parameters import check_parameter
from trainer_service.config.parsing.assignments import Assignment
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import Sampler
from trainer_service.demos.loading import read_recordings
from workers.evaluation.evaluator import Evaluator, SceneFaultError

log = logging.getLogger(__name__)

_PROGRESS_INTERVAL_S = 5.0
_LONG_EPISODE_TICKS = 2000
_MAX_COMBINATIONS = 1000


@dataclass(frozen=True, kw_only=True)
class EvaluationRequest:
    """The arguments of `corral evaluate` that say what to play, and where.

    Attributes:
        sources: Runs' folders, models, checkpoints, or `Behavior=FILE`.
        sweep: The values to play of some environment parameters, in every combination.
        like: A recording with which to compare the models' actions.
        flags: The settings that flags have given, by configuration section and then by key.
        assignments: One assignment for each `--set`.
        environ: The user's environment variables, for the players.
    """

    sources: Sequence[str | ModelFile]
    episodes: int = 100
    best: bool = False
    deterministic: bool = False
    mean_actions: bool | None = None
    sweep: Mapping[str, Sequence[float]] = field(default_factory=dict)
    like: Path | None = None
    time_limit_s: float | None = None
    flags: Flags = field(default_factory=dict)
    assignments: Sequence[Assignment] = ()
    environ: Mapping[str, str] = field(default_factory=dict, repr=False)


class Session:
    """One set of players, on which evaluators take turns.

    Attributes:
        models: The models of the request's sources.
        by_source: The same models, as a set for each source.
        fault: What has gone wrong with the players, if no more can be played.
        settings: The models' own parameters and engine settings, overridden by the flags.
    """

    players: Players

    def __init__(self, request: EvaluationRequest) -> None:
        """Load the models, so that a mistake shows before a player starts."""
        self.request = request
        self._deadline_s = time.monotonic() + (request.time_limit_s or math.inf)
        # Only the user's own flags may name plugins to trust. Settings stored in a model may not.
        from_user = load_configuration(
            None, request.flags, assignments=request.assignments, is_users_own=True
        )
        seed = from_user.settings.with_seed().env_settings.seed
        _check_sweep(request.sweep)
        if request.like:
            read_recordings(request.like)
        self._swept: Mapping[str, float] = {}
        self.fault: CorralError | None = None
        self.loader = ModelLoader(
            seed, deterministic=request.deterministic, mean_actions=request.mean_actions
        )
        self.by_source = [self.load([source]) for source in request.sources]
        self.models = ModelSet.joined(self.by_source)
        if request.best and not any(Path(str(each)).is_dir() for each in request.sources):
            raise CorralError(
                f"--best chooses in a run's folder, and {request.sources[0]} is a file."
            )
        sections = {"default_settings": {}, **self.models.scene_settings()}
        assignments = [*request.assignments, ("env_settings.seed", seed)]
        configuration = load_configuration(sections, request.flags, assignments=assignments)
        self.settings = configuration.settings
        known = self.settings.environment_parameters
        for name in request.sweep.keys() - known.keys():
            if hint := suggest_name(name, known):
                log.warning("The model was not trained with a parameter %r.%s", name, hint)

    @property
    def parameters(self) -> dict[str, str]:
        """The value or sampler of each environment parameter."""
        parameters = self.settings.environment_parameters.items()
        described = {name: each.curriculum[0].value.describe() for name, each in parameters}
        return described | {name: f"{value:.7g}" for name, value in self._swept.items()}

    def set_parameters(self, values: Mapping[str, float]) -> None:
        """Give the running players these values, from the next evaluator on."""
        if values == self._swept:
            return
        self._swept = values
        lesson = self.players.lesson
        constants = {name: Sampler("constant", (value,)) for name, value in values.items()}
        lesson = replace(
            lesson, serial=lesson.serial + 1, parameters={**lesson.parameters, **constants}
        )
        self.players = replace(self.players, lesson=lesson)

    def load(self, sources: Sequence[str | ModelFile]) -> ModelSet:
        """Find the model files that the sources name, and load them."""
        files = []
        for source in sources:
            if isinstance(source, ModelFile):
                files.append(source)
            else:
                found = find_model_files(source, best=self.request.best)
                if self.request.mean_actions is False:
                    found = list(map(self._resampled, found))
                files += with_frozen_models(found)
        return self.loader.load(files)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Start the players, and keep them in `players` until the block ends."""
        with running_players(self.settings, self.request.environ) as players:
            self.players = players
            yield

    def play_until(self, is_done: Callable[[], bool], answer: AnswerTick, advice: str = "") -> bool:
        """Call `answer` for each tick until done. Return False after a signal or the Editor's Stop.

        Raises:
            SceneFaultError: The time limit ran out. The message ends with `advice`.
        """
        is_done_or_late = self.players.play_until(lambda: is_done() or self._is_late(), answer)
        if is_done_or_late and not is_done():
            raise SceneFaultError(
                f"The --time-limit of {self.request.time_limit_s:g} s ran out.{advice}"
            )
        return is_done_or_late

    def play(self, evaluator: Evaluator) -> bool:
        """Play until the evaluator is complete, logging its progress. Return False if stopped.

        Raises:
            SceneFaultError: The scene gave an invalid value, or the time ran out.
            PlayerLostError: A player has crashed or hung.
        """
        if self.fault:
            raise self.fault
        progress = _ProgressLog(evaluator)

        def is_complete() -> bool:
            progress.log_if_due()
            return evaluator.is_complete

        advice = " If episodes do not end, set Max Step on the Agent."
        return self.play_until(is_complete, evaluator.step, advice)

    def _resampled(self, file: ModelFile) -> ModelFile:
        """Take a run's checkpoint in place of its model, which may be unable to sample."""
        if file.run is None or file.run_behavior is None:
            return file
        read = file.run.best_checkpoint if self.request.best else file.run.newest_checkpoint
        checkpoint = read(file.run_behavior)
        return file._replace(path=checkpoint.path) if checkpoint else file

    def _is_late(self) -> bool:
        return time.monotonic() >= self._deadline_s


def _check_sweep(sweep: Mapping[str, Sequence[float]]) -> None:
    for name, values in sweep.items():
        if not values:
            raise CorralError(f"The sweep of {name!r} has no values.")
        for value in values:
            check_parameter(name, value)
    combinations = math.prod(map(len, sweep.values()))
    if combinations > _MAX_COMBINATIONS:
        raise CorralError(
            f"The sweep has {combinations:,} combinations, and may have {_MAX_COMBINATIONS:,}."
        )


class _ProgressLog:
    """Logs the episode counts every few seconds, and warns once if episodes do not end."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._due_s = time.monotonic() + _PROGRESS_INTERVAL_S
        self._has_warned = False
        self._finished = 0
        self._finished_at_tick = 0

    def log_if_due(self) -> None:
        by_brain = self._evaluator.by_brain
        if time.monotonic() < self._due_s or not by_brain:
            return
        self._due_s = time.monotonic() + _PROGRESS_INTERVAL_S
        episode_counts = {
            brain: len(state.episodes.finished)
            for brain, state in by_brain.items()
            if not state.episodes.is_complete
        }
        phrases = [f"{count:,} of {brain.behavior}" for brain, count in episode_counts.items()]
        log.info("Episodes so far: %s.", ", ".join(phrases) or "all")
        finished = sum(episode_counts.values())
        if finished != self._finished:
            self._finished = finished
            self._finished_at_tick = self._evaluator.ticks
        ticks_without_episode = self._evaluator.ticks - self._finished_at_tick
        if ticks_without_episode >= _LONG_EPISODE_TICKS and not self._has_warned:
            self._has_warned = True
            log.warning(
                "No counted episode has ended in %d steps of the scene. Set Max Step on the Agent, "
                "or have it call EndEpisode.",
                ticks_without_episode,
            )
