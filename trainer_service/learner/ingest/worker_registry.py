"""The connected workers."""

import logging
import os
import time
from collections import Counter
from collections.abc import Sequence

from trainer_service.config.base import nearest_name
from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.core.protocol import (
    PROTOCOL_VERSION,
    Engine,
    Episode,
    Hello,
    LearnerMessage,
    Pulse,
    Welcome,
)
from trainer_service.core.seeds import derive_seed
from trainer_service.core.stats.run_stats import WorkerStats, WorkerTime, WorkerTrouble
from trainer_service.learner.ingest.connection import Connection
from trainer_service.stats.time_use import WorkerMeter

log = logging.getLogger(__name__)

_MAX_ERROR_LENGTH = 300
_MAX_FAILURES = 50
_VANISHED = "Its connection broke. It may have been killed, or lost its network."


class WorkerRegistry:
    """Welcomes and measures workers, and repeats earlier broadcasts to workers that join late.

    Attributes:
        builds: The fingerprint of each build that has joined, with the first worker that had it.
    """

    def __init__(self, run_id: str, seed: int, engine: Engine, *, lockstep: bool) -> None:
        self._seed = seed
        self._engine = engine
        self._lockstep = lockstep
        self.run_id = os.fsencode(run_id).decode(errors="replace")  # protobuf takes only UTF-8.
        self._meters: dict[Connection, WorkerMeter] = {}
        self._meters_by_stream: dict[int, WorkerMeter] = {}
        self._joins_by_player: Counter[int] = Counter()
        self._joins_by_name: Counter[str] = Counter()
        self._broadcasts = LearnerMessage()  # all so far, merged
        self.builds: dict[str, str] = {}
        self._removed: set[str] = set()
        self._failures: dict[str, tuple[Hello, str]] = {}  # by name, the oldest first
        self._is_dismissing = False
        self._only_essential = False

    def __len__(self) -> int:
        return len(self._meters)

    @property
    def is_paused(self) -> bool:
        return bool(self._broadcasts.paused)

    @property
    def has_player(self) -> bool:
        """Whether any player is connected and answers."""
        return any(
            meter.has_player and not _is_frozen(connection, meter)
            for connection, meter in self._meters.items()
        )

    def join(self, hello: Hello) -> Connection:
        """Welcome a worker, with a seed for each player that differs at every join."""
        if reason := self._reason_to_refuse(hello):
            self.record_failure(hello, f"It was refused. {reason}")
            raise ProtocolError(reason)
        self._failures.pop(hello.name, None)
        for earlier in self._meters:
            if earlier.hello.instance == hello.instance:
                earlier.close()  # The worker has noticed first that this stream is broken.
        connection = Connection(hello)
        joins = self._joins_by_player
        seeds = tuple(derive_seed(self._seed, player, joins[player]) for player in hello.players)
        welcome = Welcome(seeds, self._engine, self._lockstep, self.run_id)
        connection.send(LearnerMessage(welcome).merged_with(self._broadcasts))
        self._send_any_dismissal(connection)
        restarts = self._joins_by_name[hello.name]
        self._meters[connection] = WorkerMeter(hello, restarts, time.monotonic)
        self._meters_by_stream[connection.number] = self._meters[connection]
        joins.update(hello.players)
        self._joins_by_name[hello.name] += 1
        if not hello.is_essential:
            log.info("%s on %s joined with %d player(s).", hello.name, hello.host, len(seeds))
        if hello.build and hello.build not in self.builds:
            self._report_build(hello)
        return connection

    def find(self, name: str) -> list[Connection]:
        """Return the workers of a name, or raise `CorralError` if there is none."""
        named = [connection for connection in self._meters if connection.hello.name == name]
        if named:
            return named
        nearest = nearest_name(name, (connection.hello.name for connection in self._meters))
        hint = f"Did you mean {nearest!r}?" if nearest else "corral workers lists them."
        raise CorralError(f"No worker is called {name!r}. {hint}")

    def remove(self, name: str) -> None:
        """Dismiss a worker for good, or forget a worker that has failed.

        Raises:
            CorralError: The worker is unknown, or is needed.
        """
        if self._failures.pop(name, None):
            return
        named = self.find(name)
        if len(named) == len(self) and any(each.hello.is_essential for each in named):
            raise CorralError(f"{name} is the run's only worker. To end the run, use corral stop.")
        log.info("Removing %s.", name)
        self._removed.add(name)
        for connection in named:
            connection.send(LearnerMessage(stop=True))

    def was_removed(self, connection: Connection) -> bool:
        return connection.hello.name in self._removed

    def leave(self, connection: Connection) -> None:
        del self._meters[connection]
        del self._meters_by_stream[connection.number]
        if not (connection.has_said_farewell or connection.refusal or self._is_dismissing):
            self.record_failure(connection.hello, _VANISHED)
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
        self._is_dismissing = True
        self._only_essential = only_essential
        for connection in self._meters:
            self._send_any_dismissal(connection)

    def record_pulse(self, connection: Connection, pulse: Pulse) -> None:
        self._meters[connection].record(pulse)

    def record_lag(self, connection: Connection, lag: int) -> None:
        self._meters[connection].lag = max(0, lag)

    def record_warning(self, connection: Connection, text: str) -> None:
        self._meters[connection].last_error = _first_line(text)

    def record_player(self, connection: Connection) -> None:
        """Note a player's first message, which arrives before the pulse that tells of it."""
        self._meters[connection].has_player = True

    def record_failure(self, hello: Hello, error: str) -> None:
        """Keep why a worker has left, unless it was removed or has already joined again."""
        others = (each.hello for each in self._meters if each.hello is not hello)
        is_back = any(other.name == hello.name for other in others)
        if is_back or hello.name in self._removed:
            return
        self._failures[hello.name] = hello, error
        if len(self._failures) > _MAX_FAILURES:
            oldest = next(iter(self._failures))
            del self._failures[oldest]

    def failure_of(self, name: str) -> str | None:
        """Return the whole error of a worker that has failed, which quotes its player's logs."""
        return self._failures[name][1] if name in self._failures else None

    def troubles(self) -> list[WorkerTrouble]:
        failed = [
            WorkerTrouble(hello.name, hello.host, _first_line(error), has_left=True)
            for hello, error in self._failures.values()
        ]
        stuck = []
        for connection, meter in self._meters.items():
            if meter.is_silent and not _is_frozen(connection, meter):
                continue
            if silence := meter.describe_silence():
                stuck.append(WorkerTrouble(connection.hello.name, connection.hello.host, silence))
        return stuck + failed

    def record_episodes(self, stream: int, behavior: str, episodes: Sequence[Episode]) -> None:
        if meter := self._meters_by_stream.get(stream):  # The worker may have left since.
            meter.record_episodes(behavior, episodes)

    def describe(self) -> list[WorkerStats]:
        return [meter.describe() for meter in self._meters.values()]

    def times(self) -> list[WorkerTime]:
        return [meter.time for meter in self._meters.values()]

    def _reason_to_refuse(self, hello: Hello) -> str:
        if hello.protocol_version != PROTOCOL_VERSION:
            return (
                f"The worker speaks protocol {hello.protocol_version} and the learner "
                f"{PROTOCOL_VERSION}. Install the same version of corral on both."
            )
        if hello.run_id not in ("", self.run_id):
            return f"Its run was {hello.run_id!r}, and this is {self.run_id!r}."
        return "It was removed from the run." if hello.name in self._removed else ""

    def _report_build(self, hello: Hello) -> None:
        if self.builds:
            first, worker = next(iter(self.builds.items()))
            has_same_files = first.partition("+")[0] == hello.build.partition("+")[0]
            log.warning(
                "%s on %s has %s than %s: %s, not %s. If one is stale, it spoils what is learned. "
                "`corral workers RUN` shows each one's reward, and --remove NAME removes one.",
                hello.name,
                hello.host,
                "other --env-args" if has_same_files else "another build",
                worker,
                hello.build,
                first,
            )
        self.builds[hello.build] = hello.name

    def _send_any_dismissal(self, connection: Connection) -> None:
        if self._is_dismissing and (connection.hello.is_essential or not self._only_essential):
            connection.send(LearnerMessage(stop=True))


def _is_frozen(connection: Connection, meter: WorkerMeter) -> bool:
    """While reports wait in the inbox, a late pulse is the learner's fault and not the worker's."""
    return meter.is_silent and connection.inbox.empty()


def _first_line(text: str) -> str:
    """An error's later lines quote logs, which a client without the token must not see."""
    return text.partition("\n")[0][:_MAX_ERROR_LENGTH]
