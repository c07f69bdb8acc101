"""`--env builtin:NAME`."""

from workers.envs.embedded import EmbeddedEnvironment
from workers.envs.environment import Environment, Setup
from workers.plan import PlayerPlan
from workers.scenes.catalog import find_scene
from workers.scenes.simulation import Simulation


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
