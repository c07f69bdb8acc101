"""A Unity build, or the Editor, as a Gymnasium or PettingZoo environment.

`docs/how-to/python.md` says which function suits which scene, and `docs/reference/python-api.md`
describes the spaces and the arguments. Nothing here imports torch or Ray.
"""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from corral.envs.build import Build, BuildOptions
from corral.extras import require_extra

if TYPE_CHECKING:
    from gymnasium import Env
    from gymnasium.vector import AutoresetMode, VectorEnv
    from pettingzoo import ParallelEnv

__all__ = ["make", "make_parallel", "make_vec"]

_Path = str | os.PathLike[str] | None


def make(
    build: _Path = None,
    *,
    env_args: Sequence[str] = (),
    seed: int | None = None,
    **options: Unpack[BuildOptions],
) -> "Env[Any, Any]":
    """Start a scene that has one agent, as a Gymnasium `Env`. No build means the Editor.

    Raises:
        CorralError: The scene cannot start, or has several agents.
    """
    require_extra("gym", "gymnasium")
    from corral.envs.single import UnityEnv

    with Build(build, env_args, seed, options).closing_on_error() as started:
        return UnityEnv(started)


def make_vec(
    build: _Path = None,
    *,
    env_args: Sequence[str] = (),
    seed: int | None = None,
    behavior: str | None = None,
    autoreset_mode: "AutoresetMode | str" = "SameStep",
    **options: Unpack[BuildOptions],
) -> "VectorEnv[Any, Any, Any]":
    """Start a scene as a Gymnasium `VectorEnv`, with one environment for each agent.

    Args:
        behavior: The behaviour to control, if there are several. The others get neutral actions.
        autoreset_mode: `SameStep`, or `NextStep`, which Gymnasium's observation wrappers require.

    Raises:
        CorralError: The scene cannot start. A step raises it if the agents do not decide together.
    """
    require_extra("gym", "gymnasium")
    from corral.envs.vector import choose_vector_env

    vector_env = choose_vector_env(autoreset_mode)
    with Build(build, env_args, seed, options).closing_on_error() as started:
        return vector_env(started, behavior)


def make_parallel(
    build: _Path = None,
    *,
    env_args: Sequence[str] = (),
    seed: int | None = None,
    **options: Unpack[BuildOptions],
) -> "ParallelEnv[str, Any, Any]":
    """Start any scene as a PettingZoo `ParallelEnv`.

    Raises:
        CorralError: The scene cannot start.
    """
    require_extra("pettingzoo", "pettingzoo")
    from corral.envs.parallel import UnityParallelEnv

    with Build(build, env_args, seed, options).closing_on_error() as started:
        return UnityParallelEnv(started)
