"""A built-in scene, stepped inside the worker."""

from typing_extensions import override

from trainer_service.core.simulation import Reply, Tick
from workers.envs.environment import Environment, Setup
from workers.plan import PlayerPlan
from workers.scenes.catalog import find_scene
from workers.scenes.simulation import Simulation


def check_builtin(plan: PlayerPlan) -> None:
    """Make sure that the scene exists.

    Args:
        plan: With an `env_path` of the form `builtin:NAME`.
    """
    find_scene(str(plan.env.env_path))


class BuiltinEnvironment(Environment):
    """Always has a tick ready, since it steps as soon as it is replied to."""

    def __init__(self, setup: Setup) -> None:
        """Begin every agent's first episode.

        Args:
            setup: With an `env_path` of the form `builtin:NAME`.
        """
        scene = find_scene(str(setup.plan.env.env_path))
        self._simulation = Simulation(scene, setup.seed, setup.engine.num_areas)
        self._wake = setup.wake
        self.reply(Reply(parameters=setup.parameters, reset=True))

    @override
    def poll(self) -> Tick:
        return self._tick

    @override
    def reply(self, reply: Reply) -> None:
        self._tick = self._simulation.step(reply)
        self._wake()
