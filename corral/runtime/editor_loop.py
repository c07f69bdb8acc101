"""`--stay-open`: a series of runs that follows a scene while it is edited.

The runs are `NAME`, `NAME-2` and so on, and each starts from the one before.

Threads: the Editor's port belongs to no run, so that the Play which ends one run is trained on by
the next. While a run is attached, its thread alone touches the player.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count, takewhile
from typing import TYPE_CHECKING, Any

from corral.runtime.playing import log_notice
from corral.runtime.run import plan_players, run_training
from corral.runtime.signals import StopRequest
from corral.runtime.spec import RunSpec
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import Lesson
from trainer_service.core.run_stats import RunStats
from trainer_service.core.seeds import derive_seed
from trainer_service.runs.run_folder import RunFolder
from trainer_service.stats.writer import StatsWriter
from trainer_service.transport.endpoints import LearnerEndpoint
from workers.envs.environment import PlayerSetup
from workers.envs.player import Player, stop_players
from workers.envs.registry import kind_of
from workers.envs.selector import WakeableSelector
from workers.plan import PlayerHistory, WorkerPlan

if TYPE_CHECKING:
    from trainer_service.learner.learner import Learner

log = logging.getLogger(__name__)


def run_editor_loop(
    spec: RunSpec,
    stop: StopRequest,
    writers: Sequence[StatsWriter] = (),
    show: Callable[[RunStats], None] = lambda _stats: None,
) -> RunStats:
    """Train as `run_training` does, continuing the newest run of the series if there is one."""
    options = spec.settings.checkpoint_settings

    def series() -> Iterator[RunFolder]:
        return (RunFolder(options.results_dir, f"{options.run_id}-{n}") for n in count(2))

    for folder in takewhile(lambda each: each.path.exists(), series()):
        if folder.stored_initialize_from() == _run_id(spec):
            spec = _next_run(spec, folder.run_id, resume=True)
    with closing(_Editor(spec)) as editor:
        while True:
            stats = run_training(spec, stop, writers, show, editor.attach)
            if stop.received or not editor.has_scene_changed:
                return stats
            run_id = next(each.run_id for each in series() if not each.path.exists())
            log.info("The scene has changed, so %s goes on from %s.", run_id, _run_id(spec))
            spec = replace(_next_run(spec, run_id, resume=False), resume_from=None)


class _Editor:
    """The Editor's player, which gets a new worker for each Play."""

    def __init__(self, spec: RunSpec) -> None:
        assert spec.workers is not None
        settings, options = spec.settings, spec.settings.checkpoint_settings
        plan = plan_players(settings, spec.workers, RunFolder(options.results_dir, options.run_id))
        kind_of(None).check(plan)
        self._plan, self._device, self.has_scene_changed = plan, spec.workers.device, False
        self._selector, self._players = WakeableSelector(), list[Player]()
        self._setup = PlayerSetup(
            plan,
            number=0,
            seed=derive_seed(settings.env_settings.seed, 0),
            engine=settings.engine,
            selector=self._selector,
            notify=log_notice,
        )

    @contextmanager
    def attach(self, learner: "Learner", endpoint: LearnerEndpoint) -> Iterator[None]:
        self._players = self._players or [Player(self._setup, Lesson(), PlayerHistory())]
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
            self.has_scene_changed = learner.outcome.reason == "scene_changed"

    def close(self) -> None:
        stop_players(self._players)
        self._selector.close()

    def _work(self, plan: WorkerPlan, learner: "Learner") -> None:
        from workers.worker import KeptPlayers, Worker  # Deferred, since it imports ONNX Runtime.

        kept, is_over = KeptPlayers(self._players, self._selector), learner.outcome.is_over
        while not is_over.is_set():
            error = Worker(plan, is_over.is_set, kept=kept).run().error
            if error and not is_over.is_set():
                learner.outcome.fail(CorralError(error))


def _run_id(spec: RunSpec) -> str:
    return spec.settings.checkpoint_settings.run_id


def _next_run(spec: RunSpec, run_id: str, *, resume: bool) -> RunSpec:
    """Make a run start from the one before, and from nothing that only the first started from."""
    settings, no_path = spec.settings, {"init_path": None}
    options: dict[str, Any] = {"run_id": run_id, "resume": resume, "initialize_from": _run_id(spec)}
    options |= {"keep_lesson": True, "changed_at": None}
    defaults = settings.default_settings
    sections = {
        "checkpoint_settings": settings.checkpoint_settings.model_copy(update=options),
        "default_settings": defaults and defaults.model_copy(update=no_path),
        "behaviors": {n: each.model_copy(update=no_path) for n, each in settings.behaviors.items()},
    }
    return replace(spec, settings=settings.model_copy(update=sections))
