"""A rollout worker's life: join the learner, start the players, step them, and leave."""

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from trainer_service.core.conversation import Farewell, Hello, Lesson, Notice, Report, Welcome
from trainer_service.core.errors import CorralError
from workers.doorbell import Doorbell
from workers.envs.environment import PlayerLeftError, Setup
from workers.link import LearnerLink, LinkLostError
from workers.plan import WorkerPlan
from workers.player import Player
from workers.rollout import Rollout

_IDLE_S = 0.1  # how often an idle worker looks for dead players
_EXIT_PATIENCE_S = 10.0


class Worker:
    """Hosts some players. Whatever goes wrong with them is reported to the learner."""

    def __init__(self, plan: WorkerPlan) -> None:
        """Open the stream.

        Args:
            plan: Its job.
        """
        self._plan = plan
        self._doorbell = Doorbell()
        self._link = LearnerLink(plan.learner, Hello(plan.numbers), self._doorbell.ring)

    def run(self) -> None:
        """Work until told to stop.

        Raises:
            LinkLostError: The learner has refused this worker or gone away.
        """
        farewell = Farewell()
        try:
            self._work()
        except PlayerLeftError:
            self._link.notify(Notice("The Editor has left Play mode."))
        except LinkLostError:
            raise
        except CorralError as error:
            farewell = Farewell(str(error))
        except Exception:
            farewell = Farewell(f"A worker failed unexpectedly.\n{traceback.format_exc()}")
        finally:
            self._link.send(Report(farewell=farewell))
            self._link.close()

    def _work(self) -> None:
        while (orders := self._link.receive()) is None:
            self._doorbell.wait(_IDLE_S)
        if orders.stop:
            return
        welcome, lesson = orders.welcome, orders.lesson
        assert welcome is not None
        assert lesson is not None
        with self._players(welcome, lesson) as players:
            rollout = Rollout(players, self._link, lesson, welcome)
            try:
                self._step_until_stopped(rollout)
            finally:
                rollout.flush()

    def _step_until_stopped(self, rollout: Rollout) -> None:
        while True:
            # Sleeping straight after a reply hands the GIL to the thread that must send it.
            self._doorbell.wait(_IDLE_S)
            if orders := self._link.receive():
                if orders.stop:
                    return
                rollout.obey(orders)
            rollout.step()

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
                    {},
                    self._doorbell.ring,
                    self._link.notify,
                )
                players.append(Player(setup, lesson))
            yield players
        finally:
            for player in players:
                player.environment.dismiss()
            deadline_s = time.monotonic() + _EXIT_PATIENCE_S
            for player in players:
                player.environment.close(max(0.0, deadline_s - time.monotonic()))
