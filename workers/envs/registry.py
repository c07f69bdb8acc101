"""Which kind of environment an `--env` means."""

from collections.abc import Callable
from typing import NamedTuple

from trainer_service.core.errors import NotSupportedError
from workers.envs.builtin import BuiltinEnvironment, check_builtin
from workers.envs.environment import Environment, Setup
from workers.envs.unity.environment import UnityEnvironment, check_unity
from workers.plan import PlayerPlan


class EnvironmentKind(NamedTuple):
    """How to run one kind of simulation.

    Attributes:
        check: Raises `CorralError` at once for a plan that cannot work, without starting anything.
        start: Starts one player.
    """

    check: Callable[[PlayerPlan], None]
    start: Callable[[Setup], Environment]


_UNITY = EnvironmentKind(check_unity, UnityEnvironment)
_BY_PREFIX = {"builtin": EnvironmentKind(check_builtin, BuiltinEnvironment)}


def kind_of(env_path: str | None) -> EnvironmentKind:
    """Tell the kind from its prefix. Anything else is a Unity build, and nothing is the Editor.

    Args:
        env_path: `--env`.
    """
    prefix, colon, _ = (env_path or "").partition(":")
    if colon and prefix == "gym":
        raise NotSupportedError("Training a Gymnasium environment")
    return _BY_PREFIX.get(prefix, _UNITY) if colon else _UNITY
