"""Registers each Gymnasium task again with a witness, as `benchmarks.gym_tasks:Witnessed/ID`."""

from typing import Any

import gymnasium
import numpy as np
from typing_extensions import override

from benchmarks.witness import Witness

_witness = Witness(every_decisions=500)  # All copies in a process share it.


class Witnessed(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Reports its steps and returns to the process's witness."""

    _return = 0.0

    @override
    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        _, reward, terminated, truncated, _ = result
        _witness.count(1)
        self._return += float(reward)
        if terminated or truncated:
            _witness.returns.append(self._return)
            self._return = 0.0
        return result


class _WitnessedVector(gymnasium.vector.VectorWrapper):
    """A copy's step after the end of its episode is only a reset, and does not count."""

    def __init__(self, **options: Any) -> None:
        super().__init__(gymnasium.make_vec(**options))
        self._returns = np.zeros(self.num_envs)
        self._ended = 0

    @override
    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        _, reward, terminated, truncated, _ = result
        _witness.count(self.num_envs - self._ended)
        self._returns += reward
        ended = np.flatnonzero(terminated | truncated)
        _witness.returns.extend(self._returns[ended].tolist())
        self._returns[ended] = 0
        self._ended = len(ended)
        return result


def _make(**options: Any) -> gymnasium.Env[Any, Any]:
    return Witnessed(gymnasium.make(**options))


for _task in [name for name in gymnasium.registry if "/" not in name]:
    gymnasium.register(
        f"Witnessed/{_task}",
        _make,
        vector_entry_point=_WitnessedVector if gymnasium.spec(_task).vector_entry_point else None,
        kwargs={"id": _task},
        order_enforce=False,
        disable_env_checker=True,
    )
