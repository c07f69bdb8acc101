"""`--env gym:ID` and `--env gym:MODULE:ID`. Gymnasium is imported only when it is used."""

from importlib.util import find_spec
from pathlib import Path

from trainer_service.core import plugins
from trainer_service.core.errors import CorralError
from trainer_service.core.simulation import SyncEnvironment
from workers.envs.embedded import EmbeddedEnvironment
from workers.envs.environment import Environment, PlayerSetup
from workers.plan import PlayerPlan

_PREFIX = "gym:"


def check_gym(plan: PlayerPlan) -> None:
    """Raise `CorralError` unless the environment can be made and its spaces can be trained."""
    _simulation(plan, seed=0, copies=1).close()


def start_gym(setup: PlayerSetup) -> Environment:
    """Start one copy of the environment for each training area."""
    return EmbeddedEnvironment(_simulation(setup.plan, setup.seed, setup.engine.num_areas), setup)


def find_gym_config(env_path: str) -> Path | None:
    """Return the configuration that corral ships for an environment, if there is one."""
    shipped = {path.stem: path for path in Path(__file__).parent.glob("*.yaml")}
    return shipped.get(env_path.removeprefix(_PREFIX))


def _simulation(plan: PlayerPlan, seed: int, copies: int) -> SyncEnvironment:
    if find_spec("gymnasium") is None:
        raise CorralError("Gymnasium is not installed. Run: pip install gymnasium")
    from workers.envs.gym.simulation import make_simulation

    plugins.search_folder(plan.working_dir)
    return make_simulation(str(plan.env.env_path).removeprefix(_PREFIX), seed, copies)
