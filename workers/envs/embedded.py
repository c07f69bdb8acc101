"""Simulations that are stepped inside the worker."""

import traceback
from contextlib import suppress

from typing_extensions import override

from trainer_service.core.simulation import Reply, SyncEnvironment, Tick
from workers.envs.environment import Environment, PlayerLostError, PlayerSetup
from workers.plan import PlayerPlan
from workers.scenes.catalog import find_scene
from workers.scenes.simulation import Simulation


class EmbeddedEnvironment(Environment):
    """Steps the simulation inside `reply`, so `poll` always has a tick or a crash to report."""

    def __init__(self, simulation: SyncEnvironment, setup: PlayerSetup) -> None:
        """Reset a new simulation, which begins every agent's first episode."""
        self._simulation = simulation
        self._number = setup.number
        self._wake = setup.selector.wake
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
        except Exception:  # The simulation may be the user's code.
            trace = traceback.format_exc().rstrip()
            self._outcome = PlayerLostError(f"Player {self._number} raised an exception.\n{trace}")
        self._wake()

    @override
    def close(self, timeout_s: float) -> None:
        with suppress(Exception):  # A simulation that failed to step may also fail to close.
            self._simulation.close()


def check_builtin(plan: PlayerPlan) -> None:
    """Raise `CorralError` unless the plan's scene exists."""
    find_scene(str(plan.env.env_path))


def start_builtin(setup: PlayerSetup) -> Environment:
    scene = find_scene(str(setup.plan.env.env_path))
    engine = setup.engine
    simulation = Simulation(scene, setup.seed, engine.num_areas, engine.target_frame_rate)
    return EmbeddedEnvironment(simulation, setup)
