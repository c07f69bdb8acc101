"""Which kind of environment an `--env` means."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from workers.envs.embedded import check_builtin, start_builtin
from workers.envs.environment import Environment, Setup
from workers.envs.gym.launching import check_gym, find_gym_config, start_gym
from workers.envs.unity.environment import UnityEnvironment, check_unity
from workers.plan import PlayerPlan
from workers.scenes import catalog


class EnvironmentKind(NamedTuple):
    """How to run one kind of simulation.

    Attributes:
        check: Raises `CorralError` at once for a plan that cannot work, without starting anything.
        start: Starts one player.
        find_config: Gives the configuration that comes with an `--env`, if one does.
    """

    check: Callable[[PlayerPlan], None]
    start: Callable[[Setup], Environment]
    find_config: Callable[[str], Path | None] = lambda _env_path: None


_UNITY = EnvironmentKind(check_unity, UnityEnvironment)
_BY_PREFIX = {
    "builtin": EnvironmentKind(check_builtin, start_builtin, catalog.find_config),
    "gym": EnvironmentKind(check_gym, start_gym, find_gym_config),
}


def kind_of(env_path: str | None) -> EnvironmentKind:
    """Tell the kind from its prefix. Anything else is a Unity build, and nothing is the Editor.

    Args:
        env_path: `--env`.
    """
    prefix, colon, _ = (env_path or "").partition(":")
    return _BY_PREFIX.get(prefix, _UNITY) if colon else _UNITY


def is_unity(env_path: str | None) -> bool:
    """Say whether an `--env` means a build or the Editor.

    Args:
        env_path: `--env`.
    """
    return kind_of(env_path) is _UNITY


def is_build(env_path: str | None) -> bool:
    """Say whether an `--env` names a program to launch.

    Args:
        env_path: `--env`.
    """
    return env_path is not None and is_unity(env_path)
