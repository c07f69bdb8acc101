"""A rollout worker's life: join the learner, start the players, step them, and leave."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trainer_service.core.conversation import (
    Farewell,
    Hello,
    Lesson,
    Notice,
    Orders,
    Report,
    Welcome,
)
from trainer_service.core.errors import CorralError
from trainer_service.core.seeds import derive_seed
from workers.doorbell import Doorbell
from workers.envs.environment import PlayerLeftError, Setup
from workers.link import LearnerLink
from workers.plan import WorkerPlan
from workers.player import Player
from workers.rollout import Rollout

_IDLE_S = 0.1  # how often an idle worker looks for dead players
_EXIT_PATIENCE_S = 10.0
_WELCOME_TIMEOUT_S = 120.0


class LearnerUnreachableError(CorralError):
    """A worker has waited in vain for its welcome."""


class Worker:
    """Hosts some players. Whatever goes wrong with them is reported to the learner."""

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
        self._plan, self._should_leave, self._show = plan, should_leave, show
        self._doorbell = Doorbell()
        hello = Hello(plan.numbers, plan.name, plan.host, plan.is_essential)
        self._link = LearnerLink(plan.learner, hello, self._doorbell.ring)

    def run(self) -> Farewell:
        """Work until told to stop or unable to go on, and say which.

        Raises:
            LearnerUnreachableError: The learner never answered, so it has heard no farewell.
        """
        farewell = Farewell()
        try:
            self._work()
        except PlayerLeftError:
            self._notify(Notice("The Editor has left Play mode."))
        except LearnerUnreachableError:
            raise
        except CorralError as error:
            farewell = Farewell(str(error))
        except Exception:
            farewell = Farewell(f"A worker failed unexpectedly.\n{traceback.format_exc()}")
        finally:
            self._link.send(Report(farewell=farewell))
            self._link.close()
        return farewell

    def _work(self) -> None:
        if (orders := self._await_welcome()).stop:
            return
        welcome, lesson = orders.welcome, orders.lesson
        assert welcome is not None
        assert lesson is not None
        welcome = self._with_own_choices(welcome)
        with self._players(welcome, lesson) as players:
            rollout = Rollout(self._plan, players, self._link, lesson, welcome, self._notify)
            try:
                rollout.obey(orders)
                self._step_until_stopped(rollout)
            finally:
                rollout.flush()

    def _await_welcome(self) -> Orders:
        deadline_s = time.monotonic() + _WELCOME_TIMEOUT_S
        while (orders := self._link.receive()) is None:
            if self._should_leave():
                return Orders(stop=True)
            if time.monotonic() > deadline_s and not self._plan.is_essential:
                raise LearnerUnreachableError(
                    f"{self._plan.host} cannot reach the learner at {self._plan.learner.address}. "
                    "Is a firewall in the way?"
                )
            self._doorbell.wait(_IDLE_S)
        return orders

    def _with_own_choices(self, welcome: Welcome) -> Welcome:
        plan, seeds = self._plan, welcome.seeds
        if plan.seed is not None:
            seeds = tuple(derive_seed(plan.seed, number) for number in plan.numbers)
        engine = welcome.engine._replace(num_areas=plan.num_areas or welcome.engine.num_areas)
        return Welcome(seeds, engine, welcome.lockstep)

    def _step_until_stopped(self, rollout: Rollout) -> None:
        while not self._should_leave():
            # Sleeping straight after a reply hands the GIL to the thread that must send it.
            self._doorbell.wait(_IDLE_S)
            if orders := self._link.receive():
                if orders.stop:
                    return
                rollout.obey(orders)
            rollout.step()

    def _notify(self, notice: Notice) -> None:
        self._show(notice)
        self._link.send(Report(notices=(notice,)))

    @contextmanager
    def _players(self, welcome: Welcome, lesson: Lesson) -> Iterator[list[Player]]:
        players: list[Player] = []
        try:
            for number, seed in zip(self._plan.numbers, welcome.seeds, strict=True):
                setup = Setup(
                    self._plan.players,
                    number,
                    seed,
                    welcome.engine,
                    self._doorbell.ring,
                    self._notify,
                )
                players.append(Player(setup, lesson))
            yield players
        finally:
            for player in players:
                player.environment.dismiss()
            deadline_s = time.monotonic() + _EXIT_PATIENCE_S
            for player in players:
                player.environment.close(max(0.0, deadline_s - time.monotonic()))
