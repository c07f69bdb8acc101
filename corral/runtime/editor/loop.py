"""`--stay-open`: a series of runs that follows a scene while it is edited.

The runs are `NAME`, `NAME-2` and so on, with one for each version of the scene. A scene that
returns to an earlier version goes on in that version's run, so a mistaken Play costs nothing.

Threads: the Editor's port belongs to no run, so that the Play which ends one run is trained on by
the next. While a run is attached, its thread alone touches the player.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from corral.runtime.editor.series import Scene
from corral.runtime.playing import log_notice
from corral.runtime.run import plan_players, run_training
from corral.runtime.signals import StopRequest
from corral.runtime.spec import RunSpec
from trainer_service.core.errors import CorralError
from trainer_service.core.stats.run_stats import RunStats
from trainer_service.diagnostics.findings import log_finding
from trainer_service.diagnostics.scene_rules import CHANGED_OBSERVATIONS
from trainer_service.runs.run_folder import RunFolder
from trainer_service.runs.stored_run import StoredRun
from trainer_service.stats.writer import StatsWriter
from trainer_service.transport.endpoints import LearnerEndpoint
from workers.envs.player_group import PlayerGroup
from workers.envs.registry import kind_of
from workers.plan import WorkerPlan

if TYPE_CHECKING:
    from trainer_service.learner.learner import Learner

log = logging.getLogger(__name__)


def run_editor_loop(
    spec: RunSpec,
    stop: StopRequest,
    writers: Sequence[StatsWriter] = (),
    show: Callable[[RunStats], None] = lambda _stats: None,
) -> RunStats:
    """Train as `run_training` does, going on in another run whenever the scene changes."""
    assert spec.series is not None
    series = spec.series
    refused: set[str] = set()  # the runs that the current Play's scene does not fit
    with closing(_Editor(spec)) as editor:
        while True:
            stats = run_training(spec, stop, writers, show, editor.attach)
            if stop.received or editor.changed_scene is None:
                return stats
            if editor.has_played_to_stop:
                refused.clear()
            refused.add(_run_id(spec))
            if run_id := series.find_run_of(editor.changed_scene, excluded=refused):
                log.info("The scene is again that of %s, which goes on.", run_id)
                source = StoredRun.named(series.results_dir, run_id).initialized_from()
                spec = _next_run(spec, run_id, source, resume=True)
            else:
                _report_changed_observations(stats)
                run_id = series.next_id()
                source = series.find_closest_run(editor.changed_scene) or _run_id(spec)
                log.info("The scene has changed, so %s goes on from %s.", run_id, source)
                spec = _next_run(spec, run_id, source, resume=False)
                observed = {name: play for name, (_, play) in editor.changed_scene.items()}
                spec = replace(spec, observed=observed)


class _Editor:
    """The Editor's player, which gets a new worker for each Play.

    Attributes:
        changed_scene: The new scene, if the last run ended because the scene had changed.
        has_played_to_stop: Whether the last run trained through a whole Play before it ended.
    """

    def __init__(self, spec: RunSpec) -> None:
        assert spec.workers is not None
        settings = spec.settings
        options = spec.settings.checkpoint_settings
        plan = plan_players(settings, spec.workers, RunFolder(options.results_dir, options.run_id))
        kind_of(None).check(plan)
        self.changed_scene: Scene | None = None
        self.has_played_to_stop = False
        self._plan = plan
        self._device = spec.workers.device
        self._players = PlayerGroup(plan, log_notice)

    @contextmanager
    def attach(self, learner: "Learner", endpoint: LearnerEndpoint) -> Iterator[None]:
        plan = WorkerPlan(
            learner=endpoint, numbers=(0,), players=self._plan, name="editor", device=self._device
        )
        thread = threading.Thread(target=self._work, args=[plan, learner], name="editor")
        thread.start()
        try:
            yield
        finally:
            learner.outcome.end("stop_request")
            thread.join()
            has_changed = learner.outcome.reason == "scene_changed"
            self.changed_scene = learner.describe_scene() if has_changed else None

    def close(self) -> None:
        self._players.close()

    def _work(self, plan: WorkerPlan, learner: "Learner") -> None:
        from workers.worker import Worker  # Deferred, since it imports ONNX Runtime.

        is_over = learner.outcome.is_over
        self.has_played_to_stop = False
        while not is_over.is_set():
            error = Worker(plan, is_over.is_set, kept=self._players).run().error
            if error and not is_over.is_set():
                learner.outcome.fail(CorralError(error))
            self.has_played_to_stop |= not is_over.is_set()


def _report_changed_observations(stats: RunStats) -> None:
    for name, behavior in stats.behaviors.items():
        for finding in behavior.findings:
            if finding.code == CHANGED_OBSERVATIONS:
                log_finding(name, finding)


def _run_id(spec: RunSpec) -> str:
    return spec.settings.checkpoint_settings.run_id


def _next_run(spec: RunSpec, run_id: str, source: str | None, *, resume: bool) -> RunSpec:
    """Return the spec of a later run, which starts from `source` and from no `init_path`."""
    settings = spec.settings.with_checkpoint_settings(
        run_id=run_id,
        resume=resume,
        initialize_from=source,
        keep_lesson=source is not None,
        changed_at=None,
    )
    no_init_path = {"init_path": None}
    defaults = settings.default_settings
    if defaults is not None:
        defaults = defaults.model_copy(update=no_init_path)
    behaviors = {
        name: behavior.model_copy(update=no_init_path)
        for name, behavior in settings.behaviors.items()
    }
    sections = {"default_settings": defaults, "behaviors": behaviors}
    return replace(
        spec,
        settings=settings.model_copy(update=sections),
        resume_from=None,
        given_keys=frozenset(),
        observed={},
    )
