"""The workers that are connected."""

import logging
import os
import threading
import time
from collections import Counter

from trainer_service.core.errors import ProtocolError
from trainer_service.core.protocol import (
    PROTOCOL_VERSION,
    Engine,
    Hello,
    LearnerMessage,
    Pulse,
    Welcome,
)
from trainer_service.core.run_stats import WorkerStats, WorkerTime
from trainer_service.core.seeds import derive_seed
from trainer_service.learner.ingest.connection import Connection
from trainer_service.stats.time_use import WorkerMeter

log = logging.getLogger(__name__)

_DISMISSAL_TIMEOUT_S = 15.0


class WorkerRegistry:
    """Welcomes workers, measures them, and tells a late one all that the others were told."""

    def __init__(self, run_id: str, seed: int, engine: Engine, *, lockstep: bool) -> None:
        """Start with none.

        Args:
            run_id: The run's name.
            seed: The run's, from which every start of every player gets its own.
            engine: For all players.
            lockstep: Whether workers stand still during updates.
        """
        self._seed, self._engine, self._lockstep = seed, engine, lockstep
        self._run_id = os.fsencode(run_id).decode(errors="replace")  # protobuf takes only UTF-8.
        self._changed = threading.Condition()
        self._meters: dict[Connection, WorkerMeter] = {}
        self._joins_by_player, self._joins_by_name = Counter[int](), Counter[str]()
        self._standing = LearnerMessage()

    def __len__(self) -> int:
        return len(self._meters)

    @property
    def is_paused(self) -> bool:
        """Whether the workers have been told to hold their players."""
        return bool(self._standing.paused)

    def join(self, hello: Hello) -> Connection:
        """Welcome a worker.

        Args:
            hello: The first message of its stream.

        Raises:
            ProtocolError: It speaks another version of the protocol, or belongs to another run.
        """
        if hello.protocol_version != PROTOCOL_VERSION:
            raise ProtocolError(
                f"The worker speaks protocol {hello.protocol_version} and the learner "
                f"{PROTOCOL_VERSION}. Install the same version of corral on both."
            )
        if hello.run_id not in ("", self._run_id):
            raise ProtocolError(f"Its run was {hello.run_id!r}, and this is {self._run_id!r}.")
        connection = Connection(hello)
        with self._changed:
            for earlier in self._meters:
                if earlier.hello.instance == hello.instance:
                    earlier.close()  # The worker has noticed before us that its link is broken.
            joins = self._joins_by_player
            seeds = tuple(derive_seed(self._seed, n, joins[n]) for n in hello.players)
            welcome = Welcome(seeds, self._engine, self._lockstep, self._run_id)
            connection.post(LearnerMessage(welcome).merged_with(self._standing))
            restarts = self._joins_by_name[hello.name]
            self._meters[connection] = WorkerMeter(hello, restarts, time.monotonic)
            joins.update(hello.players)
            self._joins_by_name[hello.name] += 1
        if not hello.is_essential:
            log.info("%s on %s joined with %d player(s).", hello.name, hello.host, len(seeds))
        return connection

    def leave(self, connection: Connection) -> None:
        """Forget a worker.

        Args:
            connection: One whose stream has ended.
        """
        with self._changed:
            del self._meters[connection]
            self._changed.notify_all()
            if not (connection.hello.is_essential or self._standing.stop):
                rest = f"{len(self)} remain" if self else "The run waits for a worker"
                log.info("%s left. %s.", connection.hello.name, rest)

    def announce(self, message: LearnerMessage) -> None:
        """Tell every worker something, now or when it joins.

        Args:
            message: A lesson, a pause or its end, or the order to stop.
        """
        with self._changed:
            self._standing = self._standing.merged_with(message)
            for connection in self._meters:
                connection.post(message)

    def dismiss(self) -> None:
        """Send the workers home, and give them some time to leave."""
        self.announce(LearnerMessage(stop=True))
        with self._changed:
            self._changed.wait_for(lambda: not self._meters, _DISMISSAL_TIMEOUT_S)

    def note_pulse(self, connection: Connection, pulse: Pulse) -> None:
        """Learn how a worker is doing.

        Args:
            connection: The worker's.
            pulse: Its newest.
        """
        self._meters[connection].take(pulse)

    def describe(self) -> list[WorkerStats]:
        """List the workers, in the order in which they joined."""
        with self._changed:
            return [meter.describe() for meter in self._meters.values()]

    def times(self) -> list[WorkerTime]:
        """Say where each worker's time goes."""
        with self._changed:
            return [meter.time for meter in self._meters.values()]
