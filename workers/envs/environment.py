"""The interface of one running simulation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn, Protocol

from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import Engine, Notice, Sampler
from trainer_service.core.simulation import Reply, Tick
from workers.envs.selector import WakeableSelector
from workers.envs.unity.channels import SideChannel
from workers.plan import PlayerPlan


class PlayerLostError(CorralError):
    """A player has crashed or has stopped answering."""


class PlayerMemoryError(PlayerLostError):
    """A launched player exceeds its memory limit. The restart limits do not count this error."""


class PlayerLeftError(Exception):
    """A player that we did not launch is gone, as when the Editor leaves Play mode.

    The exception has a message only after a fault: the player was refused, or has crashed.
    """


@dataclass(frozen=True)
class PlayerSetup:
    """Everything needed to start one simulation.

    Attributes:
        number: The player's number.
        engine: Unity's simulation and rendering settings.
        selector: The environment wakes this selector when `poll` has something new.
        notify: Shows the user a line.
        parameters: Returns the current environment parameters, to be set before the first episode.
        survives_crashes: Whether a crashed build is restarted, and a crashed Editor is waited for.
        channels: Side channels besides those that the plan names.
    """

    plan: PlayerPlan
    number: int
    seed: int
    engine: Engine
    selector: WakeableSelector
    notify: Callable[[Notice], None]
    parameters: Callable[[], Mapping[str, Sampler]] = dict
    survives_crashes: bool = True
    channels: Sequence[SideChannel] = ()


class Environment(Protocol):
    """A simulation that produces a tick and waits for the reply. Only `close` may block."""

    is_silent: bool = False
    """Whether a player that we did not launch has stopped calling in the middle of a Play."""

    def poll(self) -> Tick | None:
        """Return the next tick, or None if it has not arrived. Reply before polling again.

        Raises:
            PlayerLostError: The simulation has died, and may be restarted.
            PlayerLeftError: A simulation that the user started is gone, and may come back.
        """

    def reply(self, reply: Reply) -> None:
        """Answer the last tick, which lets the simulation continue."""

    def refuse(self, reason: CorralError) -> NoReturn:
        """Reject the last tick instead of replying, which ends the simulation.

        Raises:
            CorralError: `reason`, or one of the errors of `poll` if a new start may succeed.
        """
        raise reason

    def trim_logs(self) -> None:
        """Keep the simulation's log files within their size limit."""
        return

    def request_stop(self) -> None:
        """Ask the simulation to end, without waiting."""
        return

    def kill(self) -> bool:
        """Start killing a lost simulation, and return whether it has ended yet."""
        self.close(timeout_s=0.0)
        return True

    def close(self, timeout_s: float) -> None:
        """End the simulation, killing it after `timeout_s`, and free its resources."""
        return
