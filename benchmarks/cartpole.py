"""Registers `CartPole-v1` again with a witness, as `benchmarks.cartpole:Witnessed/CartPole-v1`."""

from typing import Any

import gymnasium
from typing_extensions import override

from benchmarks.witness import Witness

_witness = Witness()  # All copies in a process share it.


class _Witnessed(gymnasium.Wrapper[Any, Any, Any, Any]):
    _return = 0.0

    @override
    def step(self, action: Any) -> Any:
        result = _, reward, terminated, truncated, _ = self.env.step(action)
        _witness.count(1)
        self._return += float(reward)
        if terminated or truncated:
            _witness.returns.append(self._return)
            self._return = 0.0
        return result


def _make(**options: Any) -> gymnasium.Env[Any, Any]:
    return _Witnessed(gymnasium.make("CartPole-v1", **options))


gymnasium.register("Witnessed/CartPole-v1", _make, order_enforce=False, disable_env_checker=True)
