"""Registers each task as `benchmarks.games.environments:Games/NAME-v0`, with Unity's sensors."""

import os
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformObservation
from typing_extensions import override

from benchmarks.games.tasks import TASKS
from benchmarks.gym_tasks import Witnessed

FRAME_VARIABLE = "CORRAL_BENCHMARK_FRAME_MS"
"""How long each step of all copies waits, as a Unity player does for its frame."""

_Env = gymnasium.Env[Any, Any]
_OBJECT_TYPES = 11  # in MiniGrid
_copy_numbers = count()


def _arcade(name: str) -> _Env:
    """Show a MinAtar game as a grid sensor."""
    from minatar.gym import register_envs

    if name not in gymnasium.registry:
        register_envs()
    env = TimeLimit(_plain(name), 2500)
    space = spaces.Box(0, 1, env.observation_space.shape, np.float32)
    return TransformObservation(env, lambda grid: grid.astype(np.float32), space)


def _rooms(name: str) -> _Env:
    """Show the cells in front of a MiniGrid agent: what is in each, and whether it is shut."""
    env = _plain(name)
    one_hot = np.eye(_OBJECT_TYPES, dtype=np.float32)

    def observe(seen: dict[str, Any]) -> Any:
        objects, _, states = seen["image"].reshape(-1, 3).T
        return np.concatenate([one_hot[objects].ravel(), states > 0])

    size = len(observe(env.reset()[0]))
    return TransformObservation(env, observe, spaces.Box(0, 1, (size,), np.float32))


def _pixels(name: str) -> _Env:
    """Show a ViZDoom scenario through a camera of 40 by 53 pixels, with a decision in 4 frames."""
    import vizdoom

    env: Any = _plain(name, frame_skip=4)
    env.unwrapped.game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)

    def observe(seen: dict[str, Any]) -> Any:
        stride = len(seen["screen"]) // 40  # The frame after an episode's end has another size.
        return seen["screen"][::stride, ::stride][:, :53]

    return TransformObservation(env, observe, spaces.Box(0, 255, (40, 53, 3), np.uint8))


def _plain(name: str, **options: Any) -> _Env:
    return gymnasium.make(name, disable_env_checker=True, **options)


_MAKERS: dict[str, Callable[[str], _Env]] = {"arcade": _arcade, "rooms": _rooms, "pixels": _pixels}


class _Slowed(gymnasium.Wrapper[Any, Any, Any, Any]):
    @override
    def step(self, action: Any) -> Any:
        time.sleep(float(os.environ[FRAME_VARIABLE]) / 1000)
        return self.env.step(action)


def _make(name: str) -> _Env:
    task = TASKS[name]
    env = Witnessed(_MAKERS.get(task.kind, _plain)(task.env))
    waits_for_frame = next(_copy_numbers) % task.copies == 0 and FRAME_VARIABLE in os.environ
    return _Slowed(env) if waits_for_frame else env


for _name in TASKS:
    gymnasium.register(f"Games/{_name}-v0", partial(_make, _name), disable_env_checker=True)
