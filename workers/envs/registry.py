"""Choosing the kind of environment from the value of `--env`."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from workers.envs.embedded import check_builtin, start_builtin
from workers.envs.environment import Environment, PlayerSetup
from workers.envs.gym.launching import check_gym, find_gym_config, start_gym
from workers.envs.unity.environment import UnityEnvironment, check_unity
from workers.plan import PlayerPlan
from workers.scenes import catalog


class EnvironmentKind(NamedTuple):
    """How to run one kind of simulation.

    Attributes:
        check: Raises `CorralError` for a plan that cannot work, without starting a player.
        start: Starts one player.
        find_config: Returns the configuration that is shipped for an `--env`, if any.
    """

    check: Callable[[PlayerPlan], None]
    start: Callable[[PlayerSetup], Environment]
    find_config: Callable[[str], Path | None] = lambda _env_path: None


_UNITY = EnvironmentKind(check_unity, UnityEnvironment)
_BY_PREFIX = {
    "builtin": EnvironmentKind(check_builtin, start_builtin, catalog.find_config),
    "gym": EnvironmentKind(check_gym, start_gym, find_gym_config),
}


def kind_of(env_path: str | None) -> EnvironmentKind:
    """Choose the kind by prefix. A path with no known prefix is a build, and None the Editor."""
    if env_path is None or ":" not in env_path:
        return _UNITY
    prefix = env_path.partition(":")[0]
    return _BY_PREFIX.get(prefix, _UNITY)


def is_unity(env_path: str | None) -> bool:
    """Return whether `--env` means a Unity build or the Editor."""
    return kind_of(env_path) is _UNITY


def is_build(env_path: str | None) -> bool:
    """Return whether `--env` names a Unity build to launch."""
    return env_path is not None and is_unity(env_path)


def runs_users_code(env_path: str | None) -> bool:
    """Return whether `--env` names a build to launch, or a module to import as `gym:MODULE:ID`."""
    names_module = env_path is not None and env_path.count(":") > 1
    return is_build(env_path) or names_module
