"""A run's trainers: one for each behaviour that has appeared, in a thread of its own."""

import logging
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace

import yaml

from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.core.specs import BehaviorSpec
from trainer_service.learner import compatibility
from trainer_service.learner.absence import AbsenceDetector
from trainer_service.learner.context import RunContext
from trainer_service.learner.trainer import Trainer
from trainer_service.storage.checkpoint import Checkpoint

log = logging.getLogger(__name__)

MAX_BEHAVIORS = 256
_HOW_TO_CHANGE = " Restore these, or start a new run with --initialize-from."


class Trainers(Mapping[str, Trainer]):
    """Those of the behaviours that have appeared, by name. It may be read from any thread."""

    def __init__(
        self,
        run: RunContext,
        resumed: Sequence[Checkpoint],
        *,
        on_failure: Callable[[Exception], None],
        on_finish: Callable[[], None],
    ) -> None:
        """Start none yet.

        Args:
            run: What they share.
            resumed: Their checkpoints, if the run goes on from any.
            on_failure: Told of what ends one's training.
            on_finish: Called when the last has finished.

        Raises:
            CorralError: A checkpoint cannot be resumed.
        """
        self._run, self._options = run, run.settings.checkpoint_settings
        self._on_failure, self._on_finish = on_failure, on_finish
        self._lock, self._threads = threading.Lock(), list[threading.Thread]()
        self.absent: list[str] = []
        """The unfinished behaviours without which the run has ended."""
        self._attendance = AbsenceDetector(run.settings.env_settings.timeout_wait / 2)
        self._started: dict[str, Trainer] = {}  # Replaced, never changed, so reads need no lock.
        # Built now, so that a changed network is refused before any player has started.
        self._awaited = {
            each.metadata.spec.name: (Trainer(each.metadata.spec, run, each), each)
            for each in resumed
        }
        # The run waits for these too, since they may appear late.
        self._unfinished = {name for name, (t, _) in self._awaited.items() if t.intake.is_training}

    def __getitem__(self, behavior: str) -> Trainer:
        return self._started[behavior]

    def __iter__(self) -> Iterator[str]:
        return iter(self._started)

    def __len__(self) -> int:
        return len(self._started)

    @property
    def is_stopping(self) -> bool:
        """Whether they have been told to stop, after which none is added."""
        return self._run.is_stopping.is_set()

    @property
    def with_awaited(self) -> dict[str, Trainer]:
        """These, and those of a resumed run's behaviours that have yet to appear."""
        return {
            name: trainer for name, (trainer, _) in self._awaited.copy().items()
        } | self._started

    def enrol(self, specs: Sequence[BehaviorSpec], *, is_essential: bool) -> None:
        """Start those that a worker's behaviours lack.

        Args:
            specs: As it has announced them.
            is_essential: Whether its troubles are the run's, and not just its own.

        Raises:
            ProtocolError: The worker is to be refused.
            CorralError: The run cannot go on.
        """
        with self._lock:
            for spec in specs:
                if known := self._started.get(spec.name):
                    _check_alike(spec, known.spec, "the run's")
                elif awaited := self._awaited.get(spec.name):
                    _check_alike(spec, awaited[0].spec, "its checkpoint's", _HOW_TO_CHANGE)
            try:
                for spec in specs:
                    if spec.name not in self._started and not self.is_stopping:
                        is_resumed = spec.name in self._awaited
                        self._start(self._resume(spec) if is_resumed else self._build(spec))
            except CorralError as error:
                if is_essential:
                    raise
                raise ProtocolError(str(error)) from None

    def note_activity(self, behaviors: Collection[str]) -> None:
        """End the run if all behaviours that are still in the scene have finished.

        Args:
            behaviors: Those that have just delivered steps.
        """
        if self._options.inference or not self._lock.acquire(blocking=False):
            return  # The holder may be building a trainer, and the next delivery will do as well.
        try:
            # An update holds its behaviour's workers, which is no absence.
            updating = (
                name for name, trainer in self._started.items() if trainer.intake.is_updating
            )
            self._attendance.note((*behaviors, *updating))
            are_absent = self._unfinished and all(map(self._attendance.is_absent, self._unfinished))
            if are_absent and self._started.keys() - self._unfinished:
                log.warning(
                    "The run ends without %s, which has not finished but is not in the scene. "
                    "Its files are kept.",
                    ", ".join(sorted(self._unfinished)),
                )
                self.absent, self._unfinished = sorted(self._unfinished), set()
                self._on_finish()
        finally:
            self._lock.release()

    def stop(self) -> None:
        """Have each give up its update."""
        self._run.is_stopping.set()
        with self._lock:  # One may be about to start.
            for trainer in self.values():
                trainer.intake.close()

    def save_and_close(self) -> None:
        """Wait for them, and save: every checkpoint before any model, since time may be short."""
        for thread in self._threads:
            thread.join()
        savers = [trainer.saver for trainer in self.with_awaited.values()]
        for saver in (each for each in savers if each.owes_checkpoint):
            with self._reporting_failure():
                saver.save_checkpoint(is_last_chance=True)
        for saver in savers if self._run.folder.lease.is_ours() else ():
            with self._reporting_failure():
                saver.save_models(is_last_chance=True)
            if saver.owes_checkpoint:
                saver.save_experience()

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._on_failure(error)

    def _build(self, spec: BehaviorSpec) -> Trainer:
        if len(self) >= MAX_BEHAVIORS:
            raise CorralError(f"{spec.name!r} is past the limit of {MAX_BEHAVIORS} behaviors.")
        return Trainer(spec, self._run, resumed=None)

    def _resume(self, announced: BehaviorSpec) -> Trainer:
        trainer, checkpoint = self._awaited[announced.name]
        compatibility.report_changes(announced, trainer.spec)
        pairs = zip(announced.observations, trainer.spec.observations, strict=True)
        sensors = tuple(replace(now, is_table=then.is_table) for now, then in pairs)
        # The package and the sensors' names go into checkpoints and models, and apply to demos.
        if asdict(spec := replace(announced, observations=sensors)) != asdict(trainer.spec):
            trainer = Trainer(spec, self._run, checkpoint)
        del self._awaited[announced.name]
        return trainer

    def _start(self, trainer: Trainer) -> None:
        name, trains = trainer.spec.name, not self._options.inference
        if not self and (trains or not self._options.resume):
            self._run.folder.begin(self._run.settings)
        log.info("Connected to %s: %s.", name, trainer.spec.describe())
        compatibility.report_package(trainer.spec)
        settings, step = self._run.settings.for_behavior(name), trainer.intake.progress().step
        if trains and not trainer.intake.is_training:
            log.warning("%s has reached its max_steps. Raise that to train it further.", name)
        settings_yaml = yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False)
        for writer in self._run.writers:
            writer.begin(name, step, settings_yaml)
        self._started = self._started | {name: trainer}
        self._unfinished.add(name)
        if trains:
            if self._options.resume:
                self._run.write_status()  # It must no longer say how the run ended.
            thread = threading.Thread(target=self._train, args=[trainer], name=f"train {name}")
            self._threads.append(thread)
            thread.start()

    def _train(self, trainer: Trainer) -> None:
        has_failed = False
        try:
            trainer.train()
        except Exception as error:
            has_failed = True
            self._on_failure(error)
        with self._lock:
            self._unfinished.discard(trainer.spec.name)
            if self.is_stopping or has_failed:
                return
            if not self._unfinished:
                self._on_finish()
            else:
                log.info(
                    "%s has finished, and plays on until %s has too, or has left the scene.",
                    *(trainer.spec.name, ", ".join(sorted(self._unfinished))),
                )


def _check_alike(
    announced: BehaviorSpec, known: BehaviorSpec, whose: str, advice: str = ""
) -> None:
    if differences := announced.differences(known):
        raise ProtocolError(
            f"This worker's {known.name!r} differs from {whose}: {'; '.join(differences)}.{advice}"
        )
    announced.check_sensor_order(known.sensor_names, whose.removesuffix("'s"))
