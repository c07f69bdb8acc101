"""A rollout worker: connect to the learner, start the players, step them, and disconnect.

Threads: one thread runs the whole worker, including the players' sockets, inference and
side-channel plugins. `LearnerLink` adds a reader thread and gRPC's threads, which exchange messages
with the worker's thread through queues. There are no locks.
"""

import math
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from trainer_service.core import plugins
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import (
    Farewell,
    Hello,
    LearnerMessage,
    Lesson,
    Notice,
    Report,
    Welcome,
)
from workers.envs.environment import PlayerLeftError
from workers.envs.fingerprint import fingerprint
from workers.envs.player_group import PlayerGroup, player_seeds
from workers.link import LearnerLink, LinkLostError
from workers.plan import PlayerHistory, WorkerPlan
from workers.rollout.loop import RolloutLoop

_HEARTBEAT_INTERVAL_S = 1.0
_RETRY_S = 0.5
_WELCOME_TIMEOUT_S = 120.0


class LearnerUnreachableError(CorralError):
    """The learner's welcome did not arrive in time."""


class Worker:
    """Hosts some players, and reports their experience and their failures to the learner.

    Attributes:
        farewell: The worker's final message, which holds the error if the worker failed.
    """

    def __init__(
        self,
        plan: WorkerPlan,
        should_stop: Callable[[], bool] = lambda: False,
        show: Callable[[Notice], None] = lambda _notice: None,
        kept: PlayerGroup | None = None,
        *,
        explain_after_s: float = 5.0,
    ) -> None:
        """Open the stream to the learner.

        Args:
            should_stop: Polled several times a second.
            show: Receives a copy of each notice that is sent to the learner's terminal.
            kept: A group that outlives the worker. The worker starts its players unless they are
                running, and ends as soon as one of them leaves Play mode.
            explain_after_s: How long connecting may fail before the worker says why.
        """
        plugins.trust(plan.players.plugins)
        self.farewell = Farewell()
        self._keeps_players = kept is not None
        self._plan = plan
        self._should_stop = should_stop
        self._show = show
        self._explain_after_s = explain_after_s
        self._group = kept or PlayerGroup(plan.players, self._notify)
        build = fingerprint(plan.players)
        self._hello = Hello(plan.numbers, plan.name, plan.host, plan.is_essential, build=build)
        self._link = LearnerLink(plan.learner, self._hello, self._group.selector.wake)

    def run(self) -> Farewell:
        """Work until stopped, discarding the heartbeats."""
        for _ in self.heartbeats():
            pass
        return self.farewell

    def heartbeats(self) -> Iterator[PlayerHistory]:
        """Work until told to stop or unable to continue.

        Yields:
            The players' history, about once a second.

        Raises:
            LearnerUnreachableError: The learner never answered, so no farewell was sent.
        """
        try:
            yield from self._run_with_heartbeats()
            # Skipped when Ray ends the actor by `SystemExit`: a farewell would end the run too.
            self._link.send(Report(farewell=self.farewell))
        finally:
            self._link.close()
            if not self._keeps_players:
                self._group.close()

    def _run_with_heartbeats(self) -> Iterator[PlayerHistory]:
        last_heartbeat_s = -math.inf
        try:
            with closing(self._main_loop()) as iterations:
                for _ in iterations:
                    if time.monotonic() - last_heartbeat_s >= _HEARTBEAT_INTERVAL_S:
                        last_heartbeat_s = time.monotonic()
                        yield self._history()
        except PlayerLeftError:
            if not self._keeps_players:
                self._notify(Notice("The Editor has left Play mode."))
        except LearnerUnreachableError:
            raise
        except CorralError as error:
            self.farewell = Farewell(str(error))
        except Exception:
            self.farewell = Farewell(f"A worker failed unexpectedly.\n{traceback.format_exc()}")

    def _history(self) -> PlayerHistory:
        players = self._group.players
        return PlayerHistory(
            has_stepped=any(player.has_stepped for player in players),
            restart_times_s={player.number: player.budget.times_s for player in players},
        )

    def _main_loop(self) -> Generator[None]:
        """Run the worker, yielding at every iteration so that the caller can send heartbeats."""
        timeout_s = math.inf if self._plan.is_essential else _WELCOME_TIMEOUT_S
        message = yield from self._await_welcome(timeout_s)
        if message.stop:
            return
        assert message.welcome is not None
        assert message.lesson is not None
        welcome = self._with_local_overrides(message.welcome)
        lesson = message.lesson
        self._hello = replace(self._hello, run_id=message.welcome.run_id)
        with self._running_players(welcome, lesson):
            rollout = RolloutLoop(
                self._plan,
                self._group,
                self._link,
                lesson,
                welcome,
                self._notify,
                is_for_one_play=self._keeps_players,
            )
            try:
                while not message.stop:
                    rollout.apply(message)
                    try:
                        message = yield from self._step_until_message(rollout)
                    except LinkLostError as error:
                        message = yield from self._rejoin(rollout, error)
            finally:
                rollout.flush()

    def _step_until_message(self, rollout: RolloutLoop) -> Generator[None, None, LearnerMessage]:
        while not self._should_stop():
            rollout.step()
            yield
            self._group.wait()
            if message := self._link.receive():
                return message
        return LearnerMessage(stop=True)

    def _rejoin(
        self, rollout: RolloutLoop, error: LinkLostError
    ) -> Generator[None, None, LearnerMessage]:
        """Reconnect to the learner. Players' calls stay open, which Unity tolerates for ever."""
        lost = f"Lost the learner at {self._plan.learner.address}. {error}"
        self._show(Notice(f"{lost} Holding the players until it is back.", is_warning=True))
        self._hello = replace(self._hello, decisions=rollout.decisions)
        self._reconnect()
        message = yield from self._await_welcome(math.inf)
        if message.welcome and message.lesson and not message.stop:
            rollout.rejoin(self._link, message.lesson, message.welcome)
            self._notify(Notice("A worker is connected again, with the players that it had."))
        return message

    def _reconnect(self) -> None:
        self._link.close()
        self._link = LearnerLink(self._plan.learner, self._hello, self._group.selector.wake)

    def _await_welcome(self, timeout_s: float) -> Generator[None, None, LearnerMessage]:
        failure = f"{self._plan.host} cannot reach the learner at {self._plan.learner.address}."
        began_s = time.monotonic()
        reason = ""
        has_explained = False
        while not self._should_stop():
            try:
                if message := self._link.receive():
                    return message
            except LinkLostError as error:
                reason = str(error)
                time.sleep(_RETRY_S)
                self._reconnect()
            waited_s = time.monotonic() - began_s
            if waited_s > timeout_s:
                raise LearnerUnreachableError(
                    f"{failure} Is a firewall in the way? {reason}".strip()
                )
            if reason and waited_s > self._explain_after_s and not has_explained:
                text = f"{failure} {reason} The worker keeps trying."
                self._show(Notice(text, is_warning=True))
                has_explained = True
            yield
            self._group.wait()
        return LearnerMessage(stop=True)

    def _with_local_overrides(self, welcome: Welcome) -> Welcome:
        plan = self._plan
        seeds = welcome.seeds
        if plan.seed is not None:
            seeds = tuple(player_seeds(plan.seed, plan.numbers).values())
        engine = welcome.engine
        if plan.num_areas:
            engine = engine._replace(num_areas=plan.num_areas)
        return replace(welcome, seeds=seeds, engine=engine)

    def _notify(self, notice: Notice) -> None:
        self._show(notice)
        self._link.send(Report(notices=(notice,)))

    @contextmanager
    def _running_players(self, welcome: Welcome, lesson: Lesson) -> Iterator[None]:
        try:
            if self._group.players:
                for player in self._group.players:
                    player.invalidate_lesson()  # This also resets any episodes of an earlier run.
            else:
                seeds = dict(zip(self._plan.numbers, welcome.seeds, strict=True))
                self._group.start(seeds, welcome.engine, lesson, self._plan.history)
            yield
        finally:
            if not self._keeps_players:
                self._group.stop()
