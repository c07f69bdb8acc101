"""One player: its simulation, its restarts and its lessons. `PlayerGroup` makes every player."""

import math
import time
from collections.abc import Callable, Mapping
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
    PlayerSetup,
)
from workers.envs.log_file import record_crash
from workers.envs.registry import is_build, kind_of
from workers.envs.supervision import Backoff, RestartBudget
from workers.plan import PlayerHistory

_NO_LESSON = -1


class Player:
    """Keeps one simulation running, restarts it after a crash, and sends it each new lesson.

    Attributes:
        number: The player's number, as in the name of its log.
        is_connected: Whether a tick has arrived since the simulation last started or went silent.
        tick: The tick that awaits a reply, if any.
        ticks: The number of ticks answered.
        lesson: The serial of the last lesson that was sent.
        has_stepped: Whether a step has ever succeeded. Only such a player is restarted.
        budget: The restarts that count against the user's limits.
    """

    def __init__(self, setup: PlayerSetup, lesson: Lesson, history: PlayerHistory) -> None:
        """Start the simulation.

        Args:
            setup: Its `parameters` are replaced by those of the current lesson.
            history: From the workers that ran this player before.

        Raises:
            CorralError: The simulation cannot be started.
        """
        self.number = setup.number
        self.has_stepped = history.has_stepped
        self.tick: Tick | None = None
        self.ticks = 0
        self.is_connected = False
        self.lesson = lesson.serial
        self.budget = RestartBudget(setup.plan.env, history.restart_times_s.get(self.number, ()))
        self._setup = setup
        self._steps = 0
        self._restarts = 0
        self._newest_lesson = lesson
        self._is_reset_due = False
        self._backoff = Backoff()
        self._environment: Environment | None = None
        self._terminating: Environment | None = None
        self._restart_s = 0.0
        self._first_step_s = math.inf
        self._replied_s = time.monotonic()
        if not self.has_stepped:  # Otherwise `poll` starts it, and treats a failure as a crash.
            self._start()

    @property
    def pulse(self) -> PlayerPulse:
        is_awaited = self.is_connected and self.tick is None
        silent_s = time.monotonic() - self._replied_s if is_awaited else 0.0
        return PlayerPulse(self.number, self.is_connected, self._steps, self._restarts, silent_s)

    def poll(self, lesson: Lesson, validate: Callable[[Tick], None]) -> bool:
        """Fetch the next tick if it has arrived, and restart the simulation if it has died.

        Args:
            lesson: The current lesson, for a simulation that is just starting.
            validate: Called on each new tick, and may raise `CorralError` to refuse it.

        Returns:
            Whether the player's earlier agents are gone.

        Raises:
            CorralError: The simulation died before its first step, or exceeded the restart limits.
            PlayerLeftError: The user has stopped a player that we did not launch.
        """
        if self.tick is not None:
            return False
        self._newest_lesson = lesson
        try:
            self.tick = self._next_tick(validate)
        except PlayerLostError as error:
            self._schedule_restart(error)
            return True
        except PlayerLeftError:
            self.is_connected = False
            raise
        return self.tick is not None and self.tick.is_first

    def invalidate_lesson(self) -> None:
        """Make the next reply send the current lesson and a reset, whatever the lesson's serial."""
        self.lesson = _NO_LESSON

    def request_reset(self) -> None:
        """Make the next reply reset the simulation."""
        self._is_reset_due = True

    def must_reset(self, lesson: Lesson) -> bool:
        """Return whether a reset was requested, or an unsent lesson requires one."""
        return self._is_reset_due or self.lesson < lesson.reset_serial

    def reply(self, actions: Mapping[Brain, Actions], lesson: Lesson) -> None:
        """Answer the tick with actions, and with the lesson's parameters if the lesson is new."""
        parameters = {} if lesson.serial == self.lesson else self._parameters(lesson)
        assert self._environment is not None
        self._environment.reply(Reply(actions, parameters, reset=self.must_reset(lesson)))
        self.tick = None
        self.lesson = lesson.serial
        self._replied_s = time.monotonic()
        self.ticks += 1
        self._is_reset_due = False
        self._steps += sum(len(each.continuous) for each in actions.values())

    def trim_logs(self) -> None:
        if self._environment is not None:
            self._environment.trim_logs()

    def request_stop(self) -> None:
        if self._environment is not None:
            self._environment.request_stop()

    def close(self, timeout_s: float) -> None:
        """End the simulation, killing it after `timeout_s`."""
        if self._environment is not None:
            self._environment.close(timeout_s)
        if self._terminating is not None:
            self._terminating.close(timeout_s=0.0)

    def _next_tick(self, validate: Callable[[Tick], None]) -> Tick | None:
        environment = self._environment
        if environment is None:
            # A large process takes a while to die, and the other players must not wait for that.
            if self._terminating and self._terminating.kill():
                self._terminating = None
            if self._terminating or time.monotonic() < self._restart_s:
                return None
            environment = self._start()
        tick = environment.poll()
        if tick is None:
            if environment.is_silent:
                self.is_connected = False
            return None
        try:
            validate(tick)
        except CorralError as error:
            environment.refuse(error)
        if self.ticks > 0:
            self.has_stepped = True
        if not self.is_connected:
            self.is_connected = True
            self._first_step_s = time.monotonic()
        return tick

    def _start(self) -> Environment:
        self._seed = derive_seed(self._setup.seed, self._restarts)
        setup = replace(self._setup, seed=self._seed, parameters=self._initial_parameters)
        try:
            self._environment = kind_of(setup.plan.env.env_path).start(setup)
        except (CorralError, OSError) as error:  # Someone may be replacing the build just now.
            raise PlayerLostError(f"Player {self.number} cannot start. {error}") from None
        return self._environment

    def _schedule_restart(self, error: PlayerLostError) -> None:
        if not (self.has_stepped and self._setup.survives_crashes):
            raise error
        if is_build(self._setup.plan.env.env_path):
            first_line = str(error).partition("\n")[0]
            record_crash(self._setup.plan.logs, self.number, first_line)
        if not isinstance(error, PlayerMemoryError):
            reached_limit = self.budget.try_consume(time.time())
            if reached_limit:
                raise CorralError(
                    f"Player {self.number} is out of restarts: {reached_limit}. {error}"
                )
        now_s = time.monotonic()
        delay_s = self._backoff.next_delay_s(max(0.0, now_s - self._first_step_s))
        self._terminating = self._environment
        self._environment = None
        self.is_connected = False
        self._restart_s = now_s + delay_s
        self._first_step_s = math.inf
        self._restarts += 1
        when = f" in {delay_s:g} s" if delay_s else ""
        self._setup.notify(Notice(f"Restarting a player{when}. {error}", is_warning=True))

    def _initial_parameters(self) -> dict[str, Sampler]:
        """Use the newest lesson, since the user may press Play long after the start."""
        self.lesson = self._newest_lesson.serial
        return self._parameters(self._newest_lesson)

    def _parameters(self, lesson: Lesson) -> dict[str, Sampler]:
        """Give the samplers per-player seeds, or all players would sample the same values."""
        return {
            name: sampler._replace(seed=derive_seed(sampler.seed, self._seed, lesson.serial))
            for name, sampler in lesson.parameters.items()
        }
