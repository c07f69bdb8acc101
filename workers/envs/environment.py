"""The interface of one running simulation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NoReturn, Protocol

from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import Engine, Notice, Sampler
from trainer_service.core.simulation import Reply, Tick
from workers.envs.selector import WakeableSelector
from workers.plan import PlayerPlan


class PlayerLostError(CorralError):
    """A player that we launched has exited or stopped answering."""


class PlayerMemoryError(PlayerLostError):
    """A player that we launched takes too much memory. That is no crash, for the restart limits."""


class PlayerLeftError(Exception):
    """Someone else's player is gone, as when the Editor leaves Play mode.

    It has a message only if we sent the player away.
    """


@dataclass(frozen=True)
class Setup:
    """All that one start of a simulation needs.

    Attributes:
        plan: The user's wishes.
        number: The player's.
        seed: For its randomness.
        engine: How it is to simulate and render.
        doorbell: Is to wake the worker when `poll` has something new.
        notify: Shows the user a line.
        parameters: Gives those in force, to be set as its first episode begins.
    """

    plan: PlayerPlan
    number: int
    seed: int
    engine: Engine
    doorbell: WakeableSelector
    notify: Callable[[Notice], None]
    parameters: Callable[[], Mapping[str, Sampler]] = dict


class Environment(Protocol):
    """A simulation that shows a tick, waits for the reply, and goes on. Only `close` may block."""

    is_quiet: bool = False
    """Someone else's player has stopped calling, without a word: it is paused, or it crashed."""

    def poll(self) -> Tick | None:
        """Return the next tick if it has come. It must be replied to before the next call.

        Raises:
            PlayerLostError: The simulation is dead, and might be started again.
            PlayerLeftError: It was stopped on purpose, and may be started again the same way.
        """

    def reply(self, reply: Reply) -> None:
        """Let the simulation go on.

        Args:
            reply: The answer to the last tick.
        """

    def refuse(self, reason: CorralError) -> NoReturn:
        """Give up on the simulation instead of replying.

        Args:
            reason: What is wrong with the last tick.

        Raises:
            CorralError: That reason, or one of those of `poll` if there is hope.
        """
        raise reason

    def tidy(self) -> None:
        """Keep what it leaves on the disk within bounds."""
        return

    def dismiss(self) -> None:
        """Ask the simulation to end."""
        return

    def kill(self) -> bool:
        """Begin to end a simulation that is lost, and say whether it has ended yet."""
        self.close(patience_s=0.0)
        return True

    def close(self, patience_s: float) -> None:
        """End the simulation, and free all that it holds.

        Args:
            patience_s: How long it may take to end by itself.
        """
        return
