"""One of a worker's players, across its restarts."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import Brain, Lesson, Notice, PlayerPulse, Sampler
from trainer_service.core.seeds import derive_seed
from trainer_service.core.simulation import Actions, Reply, Tick
from workers.envs.environment import (
    Environment,
    PlayerLeftError,
    PlayerLostError,
    PlayerMemoryError,
    Setup,
)
from workers.envs.registry import kind_of
from workers.envs.restarts import Backoff, RestartBudget

_NO_LESSON = -1
_EXIT_PATIENCE_S = 10.0


class Player:
    """Keeps a simulation running and up to date with the lessons.

    Attributes:
        number: As in the name of its log.
        is_connected: Whether it has ticked since it was last started or went quiet.
        tick: What it waits for a reply to, if anything.
        ticks: How many it has been replied to.
        lesson: The serial of the last lesson that it was given.
        has_stepped: Whether it has ever come through a step, which earns it its restarts.
    """

    def __init__(self, setup: Setup, lesson: Lesson, *, has_stepped: bool = False) -> None:
        """Start the simulation.

        Args:
            setup: For its first start. The parameters are taken from the lesson instead.
            lesson: The one in force.
            has_stepped: Whether it did so under an earlier worker.

        Raises:
            CorralError: It cannot be started.
        """
        self.number, self.has_stepped = setup.number, has_stepped
        self.tick: Tick | None = None
        self.ticks = self._steps = self._restarts = 0
        self.is_connected, self._newest_lesson = False, lesson
        self.lesson, self._is_reset_due = lesson.serial, False
        self._setup, self._budget, self._backoff = setup, RestartBudget(setup.plan.env), Backoff()
        self._environment: Environment | None = None
        self._dying: Environment | None = None
        self._restart_s, self._first_step_s = 0.0, math.inf
        if not has_stepped:  # Otherwise `poll` does, which takes a failure as a crash.
            self._start()

    @property
    def pulse(self) -> PlayerPulse:
        """How it is doing."""
        return PlayerPulse(self.number, self.is_connected, self._steps, self._restarts)

    def poll(self, lesson: Lesson, examine: Callable[[Tick], None]) -> bool:
        """Take the next tick if it has come, and see to the restart of a simulation that is dead.

        Args:
            lesson: The one in force, for a simulation that is just starting.
            examine: Sees each tick first, and may raise `CorralError` to have it refused.

        Returns:
            Whether the agents that it had until now are gone.

        Raises:
            CorralError: It died before its first step, or more often than the flags allow.
            PlayerLeftError: Whoever started it has stopped it.
        """
        if self.tick is not None:
            return False
        self._newest_lesson = lesson
        try:
            self.tick = self._next_tick(examine)
        except PlayerLostError as loss:
            self._bury(loss)
            return True
        except PlayerLeftError:
            self.is_connected = False
            raise
        return self.tick is not None and self.tick.is_first

    def forget_lesson(self) -> None:
        """Have the next reply reset it into the lesson then in force, whatever that is."""
        self.lesson = _NO_LESSON

    def demand_reset(self) -> None:
        """Have the next reply reset it."""
        self._is_reset_due = True

    def must_reset(self, lesson: Lesson) -> bool:
        """Say whether a reset has been demanded, or it has yet to hear of a lesson that needs one.

        Args:
            lesson: The one in force.
        """
        return self._is_reset_due or self.lesson < lesson.reset_serial

    def reply(self, actions: Mapping[Brain, Actions], lesson: Lesson) -> None:
        """Answer the tick.

        Args:
            actions: For its decisions.
            lesson: The one in force, which goes along if it is new.
        """
        parameters = {} if lesson.serial == self.lesson else self._parameters(lesson)
        assert self._environment is not None
        self._environment.reply(Reply(actions, parameters, reset=self.must_reset(lesson)))
        self.tick, self.lesson = None, lesson.serial
        self.ticks, self._is_reset_due = self.ticks + 1, False
        self._steps += sum(len(each.continuous) for each in actions.values())

    def tidy(self) -> None:
        """Do what is due once a second, even while it is held."""
        if self._environment is not None:
            self._environment.tidy()

    def dismiss(self) -> None:
        """Ask the simulation to end."""
        if self._environment is not None:
            self._environment.dismiss()

    def close(self, patience_s: float) -> None:
        """End the simulation.

        Args:
            patience_s: How long it may take to end by itself.
        """
        if self._environment is not None:
            self._environment.close(patience_s)
        if self._dying is not None:
            self._dying.close(patience_s=0.0)

    def _next_tick(self, examine: Callable[[Tick], None]) -> Tick | None:
        if (environment := self._environment) is None:
            # A large process takes a while to die, and the other players must not wait for that.
            if self._dying and self._dying.kill():
                self._dying = None
            if self._dying or time.monotonic() < self._restart_s:
                return None
            environment = self._start()
        if (tick := environment.poll()) is None:
            self.is_connected &= not environment.is_quiet
            return None
        try:
            examine(tick)
        except CorralError as error:
            environment.refuse(error)
        self.has_stepped |= self.ticks > 0
        if not self.is_connected:
            self.is_connected, self._first_step_s = True, time.monotonic()
        return tick

    def _start(self) -> Environment:
        self._seed = derive_seed(self._setup.seed, self._restarts)
        setup = replace(self._setup, seed=self._seed, parameters=self._first_parameters)
        try:
            self._environment = kind_of(setup.plan.env.env_path).start(setup)
        except (CorralError, OSError) as error:  # Someone may be replacing the build just now.
            raise PlayerLostError(f"Player {self.number} cannot start. {error}") from None
        return self._environment

    def _bury(self, loss: PlayerLostError) -> None:
        if not self.has_stepped:
            raise loss
        now_s = time.monotonic()
        if not isinstance(loss, PlayerMemoryError) and (limit := self._budget.spend(now_s)):
            raise CorralError(f"Player {self.number} is out of restarts: {limit}. {loss}")
        pause_s = self._backoff.pause_after(max(0.0, now_s - self._first_step_s))
        self._dying, self._environment, self.is_connected = self._environment, None, False
        self._restart_s, self._first_step_s = now_s + pause_s, math.inf
        self._restarts += 1
        when = f" in {pause_s:g} s" if pause_s else ""
        self._setup.notify(Notice(f"Restarting a player{when}. {loss}", is_warning=True))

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


def stop_players(players: Sequence[Player]) -> None:
    """End some players, which may take their time together.

    Args:
        players: In any state.
    """
    for player in players:
        player.dismiss()
    deadline_s = time.monotonic() + _EXIT_PATIENCE_S
    for player in players:
        player.close(max(0.0, deadline_s - time.monotonic()))
