"""A behaviour's agents, as a Gymnasium `VectorEnv`."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from typing_extensions import override

from corral.envs import spaces
from corral.envs.build import Build, Parameters
from corral.envs.slots import AgentSlots
from corral.envs.values import pack_observations
from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError


class UnityVectorEnv(VectorEnv[Any, Any, Any]):
    """Unity cannot hold one agent still, so an episode that ends is reset in the same step."""

    def __init__(self, build: Build, behavior: str | None) -> None:
        self._build, self._slots = build, AgentSlots(build, behavior)
        self.num_envs = self._slots.count
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = spaces.observation_space(self._slots.spec)
        self.single_action_space = spaces.action_space(self._slots.spec)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    @override
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if "reset_mask" in (options or {}):
            raise CorralError("Unity can only reset all agents together, so leave out reset_mask.")
        super().reset(seed=seed)
        self._build.reset(seed, options)
        self._slots.restart()
        return self._observe()

    @override
    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        reward, terminated, truncated, final = self._slots.step(actions)
        observations, infos = self._observe()
        for slot, observation in final.items():
            infos = self._add_info(infos, {"final_obs": observation, "final_info": {}}, slot)
        return observations, reward, terminated, truncated, infos

    def set_parameters(self, parameters: Parameters) -> None:
        """Send environment parameters with the next step."""
        self._build.set_parameters(parameters)

    @override
    def close_extras(self, **_options: Any) -> None:
        self._build.close()

    def _observe(self) -> tuple[Any, dict[str, Any]]:
        slots, infos = self._slots, {}
        if slots.spec.actions.branches:
            infos = {"action_mask": slots.action_mask(), "_action_mask": np.ones(slots.count, bool)}
        return pack_observations(slots.spec.sensor_names, slots.observations()), infos
