"""Simulations that are stepped inside the worker."""

import traceback
from contextlib import suppress

from typing_extensions import override

from trainer_service.core.simulation import Reply, Steppable, Tick
from workers.envs.environment import Environment, PlayerLostError, Setup
from workers.plan import PlayerPlan
from workers.scenes.catalog import find_scene
from workers.scenes.simulation import Simulation


class EmbeddedEnvironment(Environment):
    """Always has a tick ready, or has crashed, since it steps as soon as it is replied to."""

    def __init__(self, simulation: Steppable, setup: Setup) -> None:
        """Begin every agent's first episode.

        Args:
            simulation: Not yet stepped.
            setup: Gives the first parameters.
        """
        self._simulation, self._number, self._wake = simulation, setup.number, setup.doorbell.ring
        self._outcome: Tick | PlayerLostError
        self.reply(Reply(parameters=setup.parameters(), reset=True))

    @override
    def poll(self) -> Tick:
        if isinstance(self._outcome, PlayerLostError):
            raise self._outcome
        return self._outcome

    @override
    def reply(self, reply: Reply) -> None:
        try:
            self._outcome = self._simulation.step(reply)
        except Exception:  # This may be the user's code.
            trace = traceback.format_exc().rstrip()
            self._outcome = PlayerLostError(f"Player {self._number} raised an exception.\n{trace}")
        self._wake()

    @override
    def close(self, patience_s: float) -> None:
        with suppress(Exception):  # What has failed to step may well fail to close.
            self._simulation.close()


def check_builtin(plan: PlayerPlan) -> None:
    """Make sure that the scene exists.

    Args:
        plan: Names it.
    """
    find_scene(str(plan.env.env_path))


def start_builtin(setup: Setup) -> Environment:
    """Start the scene.

    Args:
        setup: Names it.
    """
    scene = find_scene(str(setup.plan.env.env_path))
    return EmbeddedEnvironment(Simulation(scene, setup.seed, setup.engine.num_areas), setup)
