"""One of a worker's players, across its restarts."""

import time
from collections.abc import Mapping
from dataclasses import replace

from trainer_service.core.conversation import Lesson, Notice, PlayerPulse, Sampler
from trainer_service.core.errors import CorralError
from trainer_service.core.seeds import derive_seed
from trainer_service.core.simulation import Actions, Brain, Reply, Tick
from workers.envs.environment import Environment, PlayerLeftError, PlayerLostError, Setup
from workers.envs.registry import kind_of
from workers.restarts import RestartBudget


class Player:
    """Keeps a simulation running and up to date with the lessons.

    Attributes:
        number: As in the name of its log.
        is_connected: Whether it has ticked since it was last started or went quiet.
        tick: What it waits for a reply to, if anything.
        ticks: How many it has been replied to.
        lesson: The serial of the last lesson that it was given.
        environment: The simulation as it was last started.
    """

    environment: Environment

    def __init__(self, setup: Setup, lesson: Lesson) -> None:
        """Start the simulation.

        Args:
            setup: For its first start. The parameters are taken from the lesson instead.
            lesson: The one in force.
        """
        self.number = setup.number
        self.tick: Tick | None = None
        self.ticks = self._steps = 0
        self.is_connected, self._newest_lesson = False, lesson
        self.lesson = lesson.serial
        self._setup, self._restarts = setup, RestartBudget(setup.plan.env)
        self._start()

    @property
    def pulse(self) -> PlayerPulse:
        """How it is doing."""
        return PlayerPulse(self.number, self.is_connected, self._steps, self._restarts.spent)

    def poll(self, lesson: Lesson) -> Tick | None:
        """Return the next tick if it has just come, restarting the simulation if it is dead.

        Args:
            lesson: The one in force, for a simulation that is just starting.

        Raises:
            CorralError: It died before its first step, or more often than the flags allow.
            PlayerLeftError: Whoever started it has stopped it.
        """
        if self.tick is not None:
            return None
        self._newest_lesson = lesson
        try:
            self.tick = self.environment.poll()
        except PlayerLostError as loss:
            self.is_connected = False
            self._restart(loss)
        except PlayerLeftError:
            self.is_connected = False
            raise
        if self.tick is not None or self.environment.is_quiet:
            self.is_connected = self.tick is not None
        return self.tick

    def must_reset(self, lesson: Lesson) -> bool:
        """Say whether it has yet to hear of a lesson that requires a reset.

        Args:
            lesson: The one in force.
        """
        return self.lesson < lesson.reset_serial

    def reply(self, actions: Mapping[Brain, Actions], lesson: Lesson) -> None:
        """Answer the tick.

        Args:
            actions: For its decisions.
            lesson: The one in force, which goes along if it is new.
        """
        parameters = {} if lesson.serial == self.lesson else self._parameters(lesson)
        self.environment.reply(Reply(actions, parameters, reset=self.must_reset(lesson)))
        self.tick, self.lesson = None, lesson.serial
        self.ticks += 1
        self._steps += sum(len(each.continuous) for each in actions.values())

    def _start(self) -> None:
        self._seed = derive_seed(self._setup.seed, self._restarts.spent)
        setup = replace(self._setup, seed=self._seed, parameters=self._first_parameters)
        self.environment = kind_of(setup.plan.env.env_path).start(setup)

    def _restart(self, loss: PlayerLostError) -> None:
        self.environment.close(patience_s=0.0)
        if self.ticks == 0:
            raise loss
        if limit := self._restarts.spend(time.monotonic()):
            raise CorralError(f"Player {self.number} is out of restarts: {limit}. {loss}")
        self._setup.notify(Notice(f"Restarting a player. {loss}", is_warning=True))
        self._start()

    def _first_parameters(self) -> dict[str, Sampler]:
        """Go by the newest lesson, since someone may press Play long after the start."""
        self.lesson = self._newest_lesson.serial
        return self._parameters(self._newest_lesson)

    def _parameters(self, lesson: Lesson) -> dict[str, Sampler]:
        """Give the samplers seeds of this player's own, or all players would draw alike."""
        return {
            name: sampler._replace(seed=derive_seed(sampler.seed, self._seed, lesson.serial))
            for name, sampler in lesson.parameters.items()
        }
