"""A whole run: its workers, its curriculum, and a trainer for each behaviour."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Sequence

import torch
import yaml

from trainer_service.config.run import RunSettings
from trainer_service.core.conversation import (
    PROTOCOL_VERSION,
    Farewell,
    Hello,
    Lesson,
    Orders,
    Report,
    Welcome,
)
from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.core.run_stats import RunStats
from trainer_service.core.seeds import derive_seed
from trainer_service.core.specs import BehaviorSpec
from trainer_service.learner.connection import Connection
from trainer_service.learner.curriculum import Curriculum
from trainer_service.learner.description import find_checkpoints, read_description
from trainer_service.learner.run_folder import RunFolder
from trainer_service.learner.status_files import StatusFiles
from trainer_service.learner.trainer import RunContext, Trainer
from trainer_service.stats.history import History
from trainer_service.stats.tensorboard import TensorBoardWriter
from trainer_service.stats.writer import StatsWriter

log = logging.getLogger(__name__)

_DISMISSAL_TIMEOUT_S = 15.0


class Learner:
    """Answers the workers from their streams' threads, and trains each behaviour in its own.

    Attributes:
        is_over: Set when every behaviour has finished, the last worker has said farewell, or
            something has failed. The owner should then call `close`.
        error: What failed first, if anything.
    """

    def __init__(
        self,
        settings: RunSettings,
        device: torch.device,
        *,
        lockstep: bool = False,
        writers: Sequence[StatsWriter] = (),
    ) -> None:
        """Get ready for the first worker.

        Args:
            settings: The run's. Its folder must have been claimed.
            device: Where to train.
            lockstep: Hold the workers still during updates (`--policy-lag 0`).
            writers: Where summaries go, besides TensorBoard and the history.
        """
        self.is_over = threading.Event()
        self.error: Exception | None = None
        self._settings, self._lockstep = settings, lockstep
        self._options = options = settings.checkpoint_settings
        self._folder = RunFolder(options.results_dir, options.run_id)
        self._began_s = time.monotonic()

        self._workers_changed = threading.Condition()
        self._connections: set[Connection] = set()
        self._joins = Counter[int]()  # by player
        self._is_dismissing = False

        self._trainers_lock = threading.Lock()
        self._trainers: dict[str, Trainer] = {}  # Replaced, never changed, so reads need no lock.
        self._threads: list[threading.Thread] = []
        self._unfinished = self._left_unfinished() if options.resume else set()
        self._is_stopping = False

        self._history = History()
        self._status = StatusFiles(self._folder, resume=options.resume)
        self._curriculum = Curriculum(
            settings.environment_parameters,
            settings.env_settings.seed,
            self._status.lessons,
            self._teach,
        )
        on_disk = [] if options.inference else [TensorBoardWriter(self._folder.behavior)]
        self._context = RunContext(
            settings,
            device,
            lockstep,
            self._curriculum,
            [self._history, *on_disk, *writers],
            self._elapsed_s,
            self._write_status,
        )

    def join(self, hello: Hello) -> Connection:
        """Welcome a worker.

        Args:
            hello: The first message of its stream.

        Raises:
            ProtocolError: It speaks another version of the protocol.
        """
        if hello.protocol_version != PROTOCOL_VERSION:
            raise ProtocolError(
                f"The worker speaks protocol {hello.protocol_version} and the learner "
                f"{PROTOCOL_VERSION}. Install the same version of corral on both."
            )
        connection, run_seed = Connection(), self._settings.env_settings.seed
        with self._workers_changed:
            seeds = tuple(derive_seed(run_seed, n, self._joins[n]) for n in hello.players)
            self._joins.update(hello.players)
            welcome = Welcome(seeds, self._settings.engine, self._lockstep)
            connection.post(Orders(welcome, self._curriculum.current, stop=self._is_dismissing))
            self._connections.add(connection)
        return connection

    def receive(self, connection: Connection, report: Report) -> None:
        """Act on a worker's report. This never waits for an update.

        Args:
            connection: From `join`.
            report: The next message of its stream.

        Raises:
            ProtocolError: The worker's behaviours differ from the run's.
        """
        for notice in report.notices:
            log.log(logging.WARNING if notice.is_warning else logging.INFO, "%s", notice.text)
        if report.behaviors:
            self._start_trainers(report.behaviors)
        trainers = self._trainers
        for spec in report.behaviors:
            if trainer := trainers.get(spec.name):
                _check_alike(spec, trainer.spec)
                trainer.intake.subscribe(connection)
        for trainer in trainers.values():
            trainer.add_player_stats(report.stats)
        for delivery in report.deliveries:
            if trainer := trainers.get(delivery.behavior):
                trainer.deliver(connection, delivery)
        if report.farewell is not None:
            self._hear_farewell(connection, report.farewell)

    def leave(self, connection: Connection) -> None:
        """Forget a worker.

        Args:
            connection: One whose stream has ended, for whatever reason.
        """
        for trainer in self._trainers.values():
            trainer.intake.unsubscribe(connection)
        with self._workers_changed:
            self._connections.discard(connection)
            self._workers_changed.notify_all()

    def fail(self, error: Exception) -> None:
        """End the run.

        Args:
            error: Why. Only the first is kept, since the others usually follow from it.
        """
        self.error = self.error or error
        self.is_over.set()

    def stats(self, cursor: int | None = None) -> RunStats:
        """Say how the run stands.

        Args:
            cursor: Include the summaries written since then.
        """
        state = "inference" if self._options.inference else "training"
        if self._is_stopping or not self._trainers:
            state = "stopping" if self._is_stopping else "waiting"
        history, cursor = self._history.since(cursor)
        return RunStats(
            run_id=self._options.run_id,
            state=state,
            elapsed_s=self._elapsed_s(),
            workers=len(self._connections),
            behaviors={name: trainer.stats() for name, trainer in self._trainers.items()},
            lessons=dict(self._curriculum.lessons),
            history=history,
            cursor=cursor,
        )

    def close(self) -> None:
        """Save and export every behaviour, and only then send the workers home."""
        self._stop_training()
        for thread in self._threads:
            thread.join()
        with self._workers_changed:
            self._is_dismissing = True
            for connection in self._connections:
                connection.post(Orders(stop=True))
            self._workers_changed.wait_for(lambda: not self._connections, _DISMISSAL_TIMEOUT_S)
        self._write_status()
        for writer in self._context.writers:
            writer.close()

    def _start_trainers(self, specs: Sequence[BehaviorSpec]) -> None:
        with self._trainers_lock:
            for spec in specs:
                if spec.name not in self._trainers and not self._is_stopping:
                    self._start_trainer(spec)

    def _start_trainer(self, spec: BehaviorSpec) -> None:
        trainer = Trainer(spec, self._context)
        if not self._trainers and not self._options.inference:
            self._folder.begin(self._settings)
        log.info("Connected to %s: %s.", spec.name, spec.describe())
        settings, step = self._settings.for_behavior(spec.name), trainer.intake.progress().step
        if step >= settings.max_steps and not self._options.inference:
            log.warning("%s has reached its max_steps. Raise that to train it further.", spec.name)
        settings_yaml = yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False)
        for writer in self._context.writers:
            writer.begin(spec.name, step, settings_yaml)
        self._trainers = self._trainers | {spec.name: trainer}
        self._unfinished.add(spec.name)
        if not self._options.inference:
            thread = threading.Thread(target=self._train, args=[trainer], name=f"train {spec.name}")
            self._threads.append(thread)
            thread.start()

    def _train(self, trainer: Trainer) -> None:
        try:
            trainer.train()
        except Exception as error:
            self.fail(error)
        with self._trainers_lock:
            self._unfinished.remove(trainer.spec.name)
            if not self._unfinished:
                self.is_over.set()
            elif not self._is_stopping and self.error is None:
                others = ", ".join(sorted(self._unfinished))
                log.info(
                    "%s has finished, and plays on while %s trains.", trainer.spec.name, others
                )

    def _left_unfinished(self) -> set[str]:
        """Name the behaviours that a resumed run must wait for, however late they appear."""
        listed, default = self._settings.behaviors, self._settings.default_settings
        return {
            folder.name
            for folder in self._folder.path.iterdir()
            if (settings := listed.get(folder.name, default))
            and (checkpoints := find_checkpoints(folder))
            and read_description(checkpoints[-1]).step < settings.max_steps
        }

    def _stop_training(self) -> None:
        with self._trainers_lock:
            self._is_stopping = True
        for trainer in self._trainers.values():
            trainer.intake.close()

    def _hear_farewell(self, connection: Connection, farewell: Farewell) -> None:
        if farewell.error:
            self.fail(CorralError(farewell.error))
        if farewell.error or self._connections == {connection}:
            self._stop_training()
            self.is_over.set()

    def _teach(self, lesson: Lesson) -> None:
        with self._workers_changed:
            for connection in self._connections:
                connection.post(Orders(lesson=lesson))

    def _write_status(self) -> None:
        if self._trainers and not self._options.inference:
            update_s = {name: trainer.update_s for name, trainer in self._trainers.items()}
            try:
                self._status.write(self.stats(), update_s)
            except OSError as error:
                log.warning("Cannot write the run's status: %s.", error)

    def _elapsed_s(self) -> float:
        return time.monotonic() - self._began_s


def _check_alike(announced: BehaviorSpec, known: BehaviorSpec) -> None:
    if announced != known:
        raise ProtocolError(
            f"This worker's {known.name!r} has {announced.describe()}, "
            f"but the run's has {known.describe()}."
        )
