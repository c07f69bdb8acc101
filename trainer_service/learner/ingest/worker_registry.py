"""The connected workers."""

import logging
import os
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


class WorkerRegistry:
    """Welcomes and measures workers, and repeats earlier broadcasts to those that join late."""

    def __init__(self, run_id: str, seed: int, engine: Engine, *, lockstep: bool) -> None:
        self._seed, self._engine, self._lockstep = seed, engine, lockstep
        self._run_id = os.fsencode(run_id).decode(errors="replace")  # protobuf takes only UTF-8.
        self._meters: dict[Connection, WorkerMeter] = {}
        self._joins_by_player, self._joins_by_name = Counter[int](), Counter[str]()
        self._broadcasts = LearnerMessage()  # all so far, merged
        self._is_dismissing = self._only_essential = False

    def __len__(self) -> int:
        return len(self._meters)

    @property
    def is_paused(self) -> bool:
        return bool(self._broadcasts.paused)

    def join(self, hello: Hello) -> Connection:
        """Welcome a worker, with a seed for each player that differs at every join."""
        if hello.protocol_version != PROTOCOL_VERSION:
            raise ProtocolError(
                f"The worker speaks protocol {hello.protocol_version} and the learner "
                f"{PROTOCOL_VERSION}. Install the same version of corral on both."
            )
        if hello.run_id not in ("", self._run_id):
            raise ProtocolError(f"Its run was {hello.run_id!r}, and this is {self._run_id!r}.")
        for earlier in self._meters:
            if earlier.hello.instance == hello.instance:
                earlier.close()  # The worker has noticed first that this stream is broken.
        connection, joins = Connection(hello), self._joins_by_player
        seeds = tuple(derive_seed(self._seed, n, joins[n]) for n in hello.players)
        welcome = Welcome(seeds, self._engine, self._lockstep, self._run_id)
        connection.send(LearnerMessage(welcome).merged_with(self._broadcasts))
        self._send_any_dismissal(connection)
        restarts = self._joins_by_name[hello.name]
        self._meters[connection] = WorkerMeter(hello, restarts, time.monotonic)
        joins.update(hello.players)
        self._joins_by_name[hello.name] += 1
        if not hello.is_essential:
            log.info("%s on %s joined with %d player(s).", hello.name, hello.host, len(seeds))
        return connection

    def leave(self, connection: Connection) -> None:
        del self._meters[connection]
        if not (connection.hello.is_essential or self._is_dismissing):
            remaining = f"{len(self)} remain" if self else "The run waits for a worker"
            log.info("%s left. %s.", connection.hello.name, remaining)

    def broadcast(self, message: LearnerMessage) -> None:
        """Send a lesson or a pause to every worker, now or when it joins."""
        self._broadcasts = self._broadcasts.merged_with(message)
        for connection in self._meters:
            connection.send(message)

    def dismiss(self, *, only_essential: bool) -> None:
        """Tell workers to exit, now or when they join. The others wait for the learner's return."""
        self._is_dismissing, self._only_essential = True, only_essential
        for connection in self._meters:
            self._send_any_dismissal(connection)

    def record_pulse(self, connection: Connection, pulse: Pulse) -> None:
        self._meters[connection].record(pulse)

    def describe(self) -> list[WorkerStats]:
        return [meter.describe() for meter in self._meters.values()]

    def times(self) -> list[WorkerTime]:
        return [meter.time for meter in self._meters.values()]

    def _send_any_dismissal(self, connection: Connection) -> None:
        if self._is_dismissing and (connection.hello.is_essential or not self._only_essential):
            connection.send(LearnerMessage(stop=True))
