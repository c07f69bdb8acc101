"""Simulations that are stepped inside the worker."""

from typing_extensions import override

from trainer_service.core.simulation import Reply, Steppable, Tick
from workers.envs.environment import Environment, Setup


class EmbeddedEnvironment(Environment):
    """Always has a tick ready, since it steps as soon as it is replied to."""

    def __init__(self, simulation: Steppable, setup: Setup) -> None:
        """Begin every agent's first episode.

        Args:
            simulation: Not yet stepped.
            setup: Gives the first parameters.
        """
        self._simulation, self._wake = simulation, setup.doorbell.ring
        self.reply(Reply(parameters=setup.parameters(), reset=True))

    @override
    def poll(self) -> Tick:
        return self._tick

    @override
    def reply(self, reply: Reply) -> None:
        self._tick = self._simulation.step(reply)
        self._wake()

    @override
    def close(self, patience_s: float) -> None:
        self._simulation.close()
