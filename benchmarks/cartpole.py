"""Registers `CartPole-v1` again with a witness, as `benchmarks.cartpole:Witnessed/CartPole-v1`."""

from typing import Any

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv
from typing_extensions import override

from benchmarks.witness import Witness

_MAX_STEPS = 500
_witness = Witness()  # All copies in a process share it.


class _WitnessedCartPole(CartPoleEnv):
    _steps = 0  # which are also the return

    @override
    def step(self, action: Any) -> Any:
        _witness.count(1)
        self._steps += 1
        return super().step(action)

    @override
    def reset(self, **options: Any) -> Any:
        if self._steps:
            _witness.returns.append(self._steps)
        self._steps = 0
        return super().reset(**options)


gymnasium.register("Witnessed/CartPole-v1", _WitnessedCartPole, max_episode_steps=_MAX_STEPS)
