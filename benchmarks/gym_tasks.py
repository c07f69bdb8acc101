"""Registers each Gymnasium task again with a witness, as `benchmarks.gym_tasks:Witnessed/ID`."""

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
    return _Witnessed(gymnasium.make(**options))


for _task in [name for name in gymnasium.registry if "/" not in name]:
    gymnasium.register(
        f"Witnessed/{_task}",
        _make,
        kwargs={"id": _task},
        order_enforce=False,
        disable_env_checker=True,
    )
