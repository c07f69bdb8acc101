"""Starting a trainer for each behaviour that appears, and deciding when all have finished."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import asdict, replace

import yaml

from trainer_service.config.behavior import SelfPlaySettings
from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.core.specs import BehaviorSpec
from trainer_service.diagnostics.observation_profile import ObservationProfile
from trainer_service.learner import compatibility
from trainer_service.learner.context import RunContext
from trainer_service.learner.self_play.opponent_pool import OpponentPool
from trainer_service.learner.trainer import Trainer
from trainer_service.runs.metadata import SelfPlayState
from trainer_service.saving.checkpoint_manager import SavedElsewhereError
from trainer_service.saving.status_files import StopReason

log = logging.getLogger(__name__)

MAX_BEHAVIORS = 256
_HOW_TO_CHANGE = " To keep its skill in the new scene, start a new run with --initialize-from."
_MAX_TICK_S = 1.0  # A longer silence of all behaviours is a pause, a restart or an update.
_GAPS_TO_WAIT = 2.0
# Of behaviours that ended for several reasons, the run reports the first of these.
_NOTABLE_ENDS: tuple[StopReason, ...] = "target_reward", "max_time", "plateau"


class SceneChangedError(ProtocolError):
    """A worker's behaviour has other sensors or actions than the run has learned."""


class TrainerController:
    """Owns the run's trainers.

    Attributes:
        trainers: The trainers of the behaviours that a worker has announced, by name.
        absent: The unfinished behaviours without which the run has ended.
        all_saved: Set once the saves at the run's end are over, whether or not they succeeded.
    """

    def __init__(self, run: RunContext) -> None:
        self._run = run
        self.trainers: dict[str, Trainer] = {}
        self.absent: list[str] = []
        self.all_saved = asyncio.Event()
        self._announced: dict[str, BehaviorSpec] = {}  # as last described, even if refused
        self._restored: dict[str, Trainer] = {}  # not yet announced
        self._unfinished: set[str] = set()
        self._tasks: list[asyncio.Task[None]] = []
        self._adding = asyncio.Lock()  # Two workers may announce the same new behaviour.
        self._absence = AbsenceDetector(run.settings.env_settings.timeout_wait / 2)

    async def restore(self) -> None:
        """Build a resumed run's trainers, to refuse a changed network before any player starts."""
        self._tasks.append(self._run.start_task(self._replace_deleted_checkpoints()))
        for checkpoint in self._run.start.checkpoints.values():
            spec = checkpoint.metadata.spec
            trainer = await Trainer.create(spec, self._run)
            self._restored[spec.name] = trainer
            if trainer.queue.is_training:  # The behaviour may appear late, so the run waits.
                self._unfinished.add(spec.name)

    def all_trainers(self) -> list[Trainer]:
        """List the trainers, including the restored ones whose behaviours have not appeared."""
        return [*self._restored.values(), *self.trainers.values()]

    def connected_trainers(self) -> dict[str, Trainer]:
        """Return a copy of `trainers`, or raise `CorralError` if there are none."""
        if not self.trainers:
            raise CorralError("No agent has connected yet, so there is no policy.")
        return dict(self.trainers)

    def describe_scene(self) -> dict[str, tuple[BehaviorSpec, ObservationProfile]]:
        """Return each behaviour of the last Play, with what was observed at its start."""
        scene = {}
        for name, spec in self._announced.items():
            observed = ObservationProfile()
            if name in self.trainers and self._run.outcome.discards_play:
                observed = self.trainers[name].monitor.diagnosis.watch.play
            scene[name] = spec, observed
        return scene

    async def add_behaviors(self, specs: Sequence[BehaviorSpec], *, is_essential: bool) -> None:
        """Start a trainer for each of a worker's behaviours that has no trainer yet.

        Args:
            is_essential: Whether a failure ends the run, instead of only refusing the worker.

        Raises:
            ProtocolError: The worker is to be refused.
            CorralError: The run cannot go on.
        """
        async with self._adding:
            self._run.announced |= {spec.name for spec in specs}
            if is_essential:
                self._announced |= {spec.name: spec for spec in specs}
            for spec in specs:
                if trainer := self.trainers.get(spec.name):
                    _check_same_spec(spec, trainer.spec, "the run")
                elif restored := self._restored.get(spec.name):
                    _check_same_spec(spec, restored.spec, "its checkpoint", _HOW_TO_CHANGE)
            try:
                for spec in specs:
                    if self._run.settings.is_frozen(spec.name):
                        await self._freeze(spec)
                    elif spec.name not in self.trainers and not self._run.is_stopping:
                        await self._start(await self._trainer_for(spec))
            except CorralError as error:
                if is_essential:
                    raise
                raise ProtocolError(str(error)) from None

    def record_activity(self, behaviors: Collection[str]) -> None:
        """Note which behaviours delivered steps, and end the run if only absent ones are left."""
        if self._run.options.inference or self._adding.locked():
            return
        # An update makes its behaviour's workers wait, which is not an absence.
        updating = (name for name, each in self.trainers.items() if each.queue.is_updating)
        self._absence.record((*behaviors, *updating))
        finished = self.trainers.keys() - self._unfinished
        are_all_absent = all(map(self._absence.is_absent, self._unfinished))
        if finished and self._unfinished and are_all_absent:
            self.absent = sorted(self._unfinished)
            self._unfinished = set()
            log.warning(
                "The run ends without %s, which has not finished but is not in the scene. "
                "Its files are kept.",
                ", ".join(self.absent),
            )
            self._end_run()

    def stop(self) -> None:
        """Abandon the running updates, and accept no more steps or behaviours."""
        self._run.is_stopping = True
        for task in self._tasks:
            task.cancel()
        for trainer in self.trainers.values():
            trainer.queue.close()

    async def save_change(self) -> None:
        """Make a change from `corral set` outlast a kill, or raise `CorralError`."""
        async with self._adding:
            if not (self._run.options.inference or self._run.is_stopping):
                for trainer in self.all_trainers():
                    await trainer.save_change()

    async def save_all(self) -> None:
        """Write every checkpoint before any model, since a scheduler may kill the process soon."""
        async with self._adding:
            trainers = self.all_trainers()
            unsaved = []
            if self.trainers:  # Otherwise the run has not begun, and has nothing of its own.
                unsaved = [trainer for trainer in trainers if await trainer.needs_final_save()]
            await self._attempt_all(trainer.save_final_checkpoint() for trainer in unsaved)
            await self._attempt_all(each.saver.save_models(is_final=True) for each in trainers)
            await self._attempt_all(trainer.save_replay_buffer() for trainer in unsaved)
        self.all_saved.set()

    async def _replace_deleted_checkpoints(self) -> None:
        """After each save, also save the behaviours whose checkpoints have been deleted.

        A behaviour that has finished, or has not appeared, has no next save of its own.
        """
        run = self._run
        while True:
            await run.save_finished.wait()
            run.save_finished.clear()
            for trainer in self.all_trainers():
                if await trainer.saver.is_checkpoint_deleted() and not run.is_stopping:
                    trainer.saver.save_in_background(trainer.checkpoint(), trainer.levels)

    async def _attempt_all(self, saves: Iterable[Awaitable[None]]) -> None:
        for save in saves:
            try:
                await save
            except Exception as error:
                if isinstance(error, SavedElsewhereError) and self._run.outcome.error is not None:
                    log.warning("%s", error)  # Only the run's first error is reported.
                self._run.outcome.fail(error)

    async def _freeze(self, spec: BehaviorSpec) -> None:
        """Give a behaviour no trainer, so that no untrained model of it is ever written."""
        run = self._run
        name = spec.name
        if name not in run.league.pools:
            models = await run.outside_models(spec)
            pool = OpponentPool(SelfPlaySettings(), SelfPlayState(), {}, models, "frozen")
            run.league.pools[name] = pool
            path = run.settings.for_behavior(name).frozen_model
            log.info("%s is played by %s, and does not learn.", name, path)

    async def _trainer_for(self, announced: BehaviorSpec) -> Trainer:
        if announced.name not in self._restored:
            if len(self.trainers) >= MAX_BEHAVIORS:
                name = announced.name
                raise CorralError(f"{name!r} is past the limit of {MAX_BEHAVIORS} behaviors.")
            return await Trainer.create(announced, self._run)
        trainer = self._restored[announced.name]
        compatibility.report_changes(announced, trainer.spec)
        pairs = zip(announced.observations, trainer.spec.observations, strict=True)
        sensors = tuple(replace(sensor, is_table=stored.is_table) for sensor, stored in pairs)
        spec = replace(announced, observations=sensors)
        # The package and the sensors' names go into checkpoints and models, and apply to demos.
        if asdict(spec) != asdict(trainer.spec):
            return await Trainer.create(spec, self._run)
        return trainer

    async def _start(self, trainer: Trainer) -> None:
        run = self._run
        name = trainer.spec.name
        step = trainer.queue.step
        if run.is_stopping:
            return
        configured = trainer.settings.configured.model_dump(mode="json")
        settings_yaml = yaml.safe_dump(configured, sort_keys=False)
        await run.storage_thread.run(run.storage.begin_behavior, name, step, settings_yaml)
        for writer in run.writers:
            writer.begin(name, step, settings_yaml)
        log.info("Connected to %s: %s.", name, trainer.spec.describe())
        compatibility.report_package(trainer.spec)
        self._restored.pop(name, None)
        self.trainers[name] = trainer
        self._unfinished.add(name)
        if run.options.inference:
            return
        if not trainer.queue.is_training:
            log.warning("%s %s", name, trainer.settings.end.describe())
        if run.options.resume:  # The status files still say how the run ended.
            run.status_stale.set()
        trainer.has_unsaved_state = True
        if run.curriculum.overrides != run.start.curriculum.overrides:  # set before it appeared
            trainer.saver.schedule.request_interim()
        if not run.is_stopping:
            self._tasks.append(run.start_task(self._train(trainer)))

    async def _train(self, trainer: Trainer) -> None:
        await trainer.train()
        async with self._adding:  # A behaviour that is just appearing keeps the run going.
            self._unfinished.discard(trainer.spec.name)
        if self._unfinished:
            log.info(
                "%s has finished, and plays on until %s has too, or has left the scene.",
                trainer.spec.name,
                ", ".join(sorted(self._unfinished)),
            )
        else:
            self._end_run()

    def _end_run(self) -> None:
        reasons = {
            each.stop_reason for each in self.trainers.values() if not each.queue.is_training
        }
        self._run.outcome.end(
            next((each for each in _NOTABLE_ENDS if each in reasons), "max_steps")
        )


class AbsenceDetector:
    """Tells a behaviour that has left the scene from one that only appears now and then.

    Silence is measured in play time: the time during which any behaviour delivers steps.
    """

    def __init__(self, timeout_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._timeout_s = timeout_s
        self._clock = clock
        self._recorded_s = clock()
        self._played_s = 0.0
        self._seen_s: dict[str, float] = {}
        self._longest_gap_s: dict[str, float] = {}

    def record(self, active_behaviors: Iterable[str]) -> None:
        now_s = self._clock()
        self._played_s += min(now_s - self._recorded_s, _MAX_TICK_S)
        self._recorded_s = now_s
        for name in active_behaviors:
            gap_s = self._played_s - self._seen_s.get(name, self._played_s)
            self._longest_gap_s[name] = max(gap_s, self._longest_gap_s.get(name, 0.0))
            self._seen_s[name] = self._played_s

    def is_absent(self, behavior: str) -> bool:
        """Whether the silence exceeds both the timeout and twice the behaviour's longest gap."""
        usual_s = _GAPS_TO_WAIT * self._longest_gap_s.get(behavior, 0.0)
        return self._played_s - self._seen_s.get(behavior, 0.0) > max(self._timeout_s, usual_s)


def _check_same_spec(
    announced: BehaviorSpec, expected: BehaviorSpec, source: str, advice: str = ""
) -> None:
    differences = "; ".join(announced.differences(expected))
    if differences:
        raise SceneChangedError(
            f"This worker's {expected.name!r} differs from {source}'s: {differences}.{advice}"
        )
    try:
        announced.check_sensor_order(expected.sensor_names, source)
    except ProtocolError as error:
        raise SceneChangedError(f"{error}{advice}") from None
