"""A run's trainers: one for each behaviour that has appeared, in a thread of its own."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import yaml

from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.core.specs import BehaviorSpec
from trainer_service.learner import compatibility
from trainer_service.learner.checkpoint import Checkpoint
from trainer_service.learner.context import RunContext
from trainer_service.learner.run_folder import RunFolder
from trainer_service.learner.trainer import Trainer

log = logging.getLogger(__name__)

MAX_BEHAVIORS = 256
_HOW_TO_CHANGE = " Restore these, or start a new run with --initialize-from."


class Trainers(Mapping[str, Trainer]):
    """By behaviour. It may be read from any thread.

    Attributes:
        is_stopping: Whether they have been told to stop, after which none is added.
    """

    def __init__(
        self,
        run: RunContext,
        folder: RunFolder,
        resumed: Sequence[Checkpoint],
        *,
        on_failure: Callable[[Exception], None],
        on_finish: Callable[[], None],
    ) -> None:
        """Start none yet.

        Args:
            run: What they share.
            folder: The run's.
            resumed: Their checkpoints, if the run goes on from any.
            on_failure: Told of what ends one's training.
            on_finish: Called when the last has finished.

        Raises:
            CorralError: A checkpoint cannot be resumed.
        """
        self._run, self._folder, self._options = run, folder, run.settings.checkpoint_settings
        self._on_failure, self._on_finish = on_failure, on_finish
        self._lock, self._threads, self.is_stopping = (
            threading.Lock(),
            list[threading.Thread](),
            False,
        )
        self._started: dict[str, Trainer] = {}  # Replaced, never changed, so reads need no lock.
        # Built now, so that a changed network is refused before any player has started.
        self._awaited = {
            each.description.spec.name: (Trainer(each.description.spec, run, each), each)
            for each in resumed
        }
        # The run must wait for these, however late they appear.
        self._unfinished = {name for name, (t, _) in self._awaited.items() if t.intake.is_training}

    def __getitem__(self, behavior: str) -> Trainer:
        return self._started[behavior]

    def __iter__(self) -> Iterator[str]:
        return iter(self._started)

    def __len__(self) -> int:
        return len(self._started)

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

    def stop(self) -> None:
        """Have each give up its update and save."""
        with self._lock:
            self.is_stopping = True
        for trainer in self.values():
            trainer.intake.close()

    def join(self) -> None:
        """Wait until they have."""
        for thread in self._threads:
            thread.join()

    def _build(self, spec: BehaviorSpec) -> Trainer:
        if len(self) >= MAX_BEHAVIORS:
            raise CorralError(f"{spec.name!r} is past the limit of {MAX_BEHAVIORS} behaviors.")
        return Trainer(spec, self._run, resumed=None)

    def _resume(self, announced: BehaviorSpec) -> Trainer:
        trainer, checkpoint = self._awaited[announced.name]
        compatibility.report_changes(announced, trainer.spec)
        if announced.package != trainer.spec.package:  # It decides how demos are read, too.
            trainer = Trainer(
                replace(trainer.spec, package=announced.package), self._run, checkpoint
            )
        del self._awaited[announced.name]
        return trainer

    def _start(self, trainer: Trainer) -> None:
        name, trains = trainer.spec.name, not self._options.inference
        if trains and not self:
            self._folder.begin(self._run.settings)
        log.info("Connected to %s: %s.", name, trainer.spec.describe())
        compatibility.report_package(trainer.spec)
        settings, step = self._run.settings.for_behavior(name), trainer.intake.progress().step
        if trains and step >= settings.max_steps:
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
            self._unfinished.remove(trainer.spec.name)
            if not self._unfinished:
                self._on_finish()
            elif not (self.is_stopping or has_failed):
                log.info(
                    "%s has finished, and plays on until %s has too, or until the run is stopped.",
                    *(trainer.spec.name, ", ".join(sorted(self._unfinished))),
                )


def _check_alike(
    announced: BehaviorSpec, known: BehaviorSpec, whose: str, advice: str = ""
) -> None:
    if differences := announced.differences(known):
        raise ProtocolError(
            f"This worker's {known.name!r} differs from {whose}: {'; '.join(differences)}.{advice}"
        )
