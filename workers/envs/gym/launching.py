"""`--env gym:ID` and `--env gym:MODULE:ID`. Gymnasium is imported only once one is asked for."""

import sys
from importlib.util import find_spec
from pathlib import Path

from trainer_service.core.errors import CorralError
from trainer_service.core.simulation import Steppable
from workers.envs.embedded import EmbeddedEnvironment
from workers.envs.environment import Environment, Setup
from workers.plan import PlayerPlan

_PREFIX = "gym:"


def check_gym(plan: PlayerPlan) -> None:
    """Make sure that the environment can be made, and that its spaces can be trained.

    Args:
        plan: Names it.
    """
    _simulation(plan, seed=0, copies=1).close()


def start_gym(setup: Setup) -> Environment:
    """Start one copy of the environment for each training area.

    Args:
        setup: Names it.
    """
    return EmbeddedEnvironment(_simulation(setup.plan, setup.seed, setup.engine.num_areas), setup)


def find_gym_config(env_path: str) -> Path | None:
    """Return the configuration that comes with corral for an environment, if there is one.

    Args:
        env_path: `--env`.
    """
    shipped = {path.stem: path for path in Path(__file__).parent.glob("*.yaml")}
    return shipped.get(env_path.removeprefix(_PREFIX))


def _simulation(plan: PlayerPlan, seed: int, copies: int) -> Steppable:
    if find_spec("gymnasium") is None:
        raise CorralError("Gymnasium is not installed. Run: pip install gymnasium")
    from workers.envs.gym.simulation import GymSimulation

    # As `python -m` would, so that the user's own module is found. Last, so that it hides nothing.
    if (folder := str(plan.working_dir)) not in sys.path:
        sys.path.append(folder)
    return GymSimulation(str(plan.env.env_path).removeprefix(_PREFIX), seed, copies)
