"""A rollout worker's life: join the learner, start the players, step them, and leave."""

import math
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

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
from trainer_service.core.seeds import derive_seed
from workers.envs.environment import PlayerLeftError, Setup
from workers.envs.player import Player, stop_players
from workers.envs.selector import WakeableSelector
from workers.link import LearnerLink, LinkLostError
from workers.plan import WorkerPlan
from workers.rollout.loop import RolloutLoop

_IDLE_S = 0.1  # how often an idle worker looks for dead players
_BEAT_EVERY_S = 1.0
_RETRY_S = 0.5
_WELCOME_TIMEOUT_S = 120.0


class LearnerUnreachableError(CorralError):
    """A worker has waited in vain for its welcome."""


class Worker:
    """Hosts some players. Whatever goes wrong with them is reported to the learner.

    Attributes:
        farewell: How its work ended.
    """

    def __init__(
        self,
        plan: WorkerPlan,
        should_leave: Callable[[], bool] = lambda: False,
        show: Callable[[Notice], None] = lambda _notice: None,
    ) -> None:
        """Open the stream.

        Args:
            plan: Its job.
            should_leave: Asked several times a second.
            show: Takes a copy of each line that is sent to the learner's terminal.
        """
        self.farewell = Farewell()
        self._plan, self._should_leave, self._show = plan, should_leave, show
        self._doorbell, self._players = WakeableSelector(), list[Player]()
        self._hello = Hello(plan.numbers, plan.name, plan.host, plan.is_essential)
        self._link = LearnerLink(plan.learner, self._hello, self._doorbell.ring)

    def run(self) -> Farewell:
        """Do all of `heartbeats`, and say how it ended."""
        for _ in self.heartbeats():
            pass
        return self.farewell

    def heartbeats(self) -> Iterator[bool]:
        """Work until told to stop or unable to go on.

        Yields:
            About once a second, whether any player has stepped.

        Raises:
            LearnerUnreachableError: The learner never answered, so it has heard no farewell.
        """
        try:
            yield from self._beat()
            # Not if Ray is ending it by `SystemExit`, or the run would end too.
            self._link.send(Report(farewell=self.farewell))
        finally:
            self._link.close()
            self._doorbell.close()

    def _beat(self) -> Iterator[bool]:
        beaten_s = -math.inf
        try:
            with closing(self._work()) as turns:
                for _ in turns:
                    if time.monotonic() - beaten_s >= _BEAT_EVERY_S:
                        beaten_s = time.monotonic()
                        for player in self._players:
                            player.tidy()
                        yield any(player.has_stepped for player in self._players)
        except PlayerLeftError:
            self._notify(Notice("The Editor has left Play mode."))
        except LearnerUnreachableError:
            raise
        except CorralError as error:
            self.farewell = Farewell(str(error))
        except Exception:
            self.farewell = Farewell(f"A worker failed unexpectedly.\n{traceback.format_exc()}")

    def _work(self) -> Generator[None]:
        """Yield at every turn of every loop."""
        patience_s = math.inf if self._plan.is_essential else _WELCOME_TIMEOUT_S
        if (orders := (yield from self._await_welcome(patience_s))).stop:
            return
        assert orders.welcome is not None
        assert orders.lesson is not None
        welcome, lesson = self._with_own_choices(orders.welcome), orders.lesson
        self._hello = replace(self._hello, run_id=orders.welcome.run_id)
        with self._running_players(welcome, lesson):
            rollout = RolloutLoop(
                self._plan, self._players, self._link, lesson, welcome, self._notify
            )
            try:
                while not orders.stop:
                    rollout.obey(orders)
                    try:
                        orders = yield from self._step_until_ordered(rollout)
                    except LinkLostError as loss:
                        orders = yield from self._rejoin(rollout, loss)
            finally:
                rollout.flush()

    def _step_until_ordered(self, rollout: RolloutLoop) -> Generator[None, None, LearnerMessage]:
        while not self._should_leave():
            rollout.step()
            yield
            self._doorbell.wait(_IDLE_S)
            if orders := self._link.receive():
                return orders
        return LearnerMessage(stop=True)

    def _rejoin(
        self, rollout: RolloutLoop, loss: LinkLostError
    ) -> Generator[None, None, LearnerMessage]:
        """Leave every player's call open, which Unity tolerates for ever."""
        self._show(Notice(f"{loss} Holding the players until it is back.", is_warning=True))
        self._hello = replace(self._hello, decisions=rollout.decisions)
        self._reconnect()
        orders = yield from self._await_welcome(math.inf)
        if orders.welcome and orders.lesson and not orders.stop:
            rollout.rejoin(self._link, orders.lesson, orders.welcome)
            self._notify(Notice("A worker is connected again, with the players that it had."))
        return orders

    def _reconnect(self) -> None:
        self._link.close()
        self._link = LearnerLink(self._plan.learner, self._hello, self._doorbell.ring)

    def _await_welcome(self, patience_s: float) -> Generator[None, None, LearnerMessage]:
        deadline_s = time.monotonic() + patience_s
        while not self._should_leave():
            try:
                if orders := self._link.receive():
                    return orders
            except LinkLostError:
                time.sleep(_RETRY_S)
                self._reconnect()
            if time.monotonic() > deadline_s:
                raise LearnerUnreachableError(
                    f"{self._plan.host} cannot reach the learner at {self._plan.learner.address}. "
                    "Is a firewall in the way?"
                )
            yield
            self._doorbell.wait(_IDLE_S)
        return LearnerMessage(stop=True)

    def _with_own_choices(self, welcome: Welcome) -> Welcome:
        plan, seeds = self._plan, welcome.seeds
        if plan.seed is not None:
            seeds = tuple(derive_seed(plan.seed, number) for number in plan.numbers)
        engine = welcome.engine._replace(num_areas=plan.num_areas or welcome.engine.num_areas)
        return replace(welcome, seeds=seeds, engine=engine)

    def _notify(self, notice: Notice) -> None:
        self._show(notice)
        self._link.send(Report(notices=(notice,)))

    @contextmanager
    def _running_players(self, welcome: Welcome, lesson: Lesson) -> Iterator[None]:
        plan, doorbell = self._plan, self._doorbell
        try:
            for number, seed in zip(plan.numbers, welcome.seeds, strict=True):
                setup = Setup(plan.players, number, seed, welcome.engine, doorbell, self._notify)
                self._players.append(Player(setup, lesson, has_stepped=plan.has_stepped))
            yield
        finally:
            stop_players(self._players)
