"""A scene of one agent, as a Gymnasium `Env`."""

from typing import Any

from gymnasium import Env
from gymnasium.envs.registration import EnvSpec
from gymnasium.error import ResetNeeded
from typing_extensions import override

from corral.envs import spaces
from corral.envs.build import Build, Parameters
from corral.envs.slots import AgentSlots
from corral.envs.values import mask_info, pack_observations, unpack_actions
from trainer_service.core.arrays import Bools
from trainer_service.core.errors import CorralError


class UnityEnv(Env[Any, Any]):
    """Unity begins the next episode itself, so `reset` resets the scene only within an episode."""

    def __init__(self, build: Build) -> None:
        self._build = build
        self._slots = AgentSlots(build, None)
        self._has_ended = False
        if self._slots.count > 1:
            raise CorralError(
                f"The scene has {self._slots.count} agents, and a Gymnasium Env has one. Use "
                "corral.envs.make_vec, or make_parallel if they decide at different times."
            )
        self.observation_space = spaces.observation_space(self._slots.spec)
        self.action_space = spaces.action_space(self._slots.spec)
        if build.is_editor:  # The Editor cannot be restarted with a seed.
            self.spec = EnvSpec("UnityEditor", nondeterministic=True)

    @override
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        has_changes = seed is not None or bool(options) or self._build.has_unsent_parameters
        has_unity_reset = self._has_ended and self._build.close.alive
        if has_changes or not has_unity_reset:
            self._build.reset(seed, options)
        self._slots.restart()
        self._has_ended = False
        return self._observe()

    @override
    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._has_ended:
            raise ResetNeeded("The episode has ended. Call reset first.")
        actions = unpack_actions(action, self._slots.spec.actions, rows=1)
        reward, terminated, truncated, final = self._slots.step(actions, stops_at_ending=True)
        self._has_ended = bool(final)
        observation, info = self._observe()
        if self._has_ended:
            observation = final[0]
        return observation, reward.item(), terminated.item(), truncated.item(), info

    def action_masks(self) -> Bools:
        """Return which choices are allowed, with the branches joined, as `MaskablePPO` asks."""
        return self._slots.action_mask().astype(bool).ravel()

    def set_parameters(self, parameters: Parameters) -> None:
        """Send environment parameters with the next step."""
        self._build.set_parameters(parameters)

    @override
    def close(self) -> None:
        self._build.close()

    def _observe(self) -> tuple[Any, dict[str, Any]]:
        slots = self._slots
        readings = [each[0] for each in slots.observations()]
        info = mask_info(slots.action_mask()[0], slots.spec.actions)
        return pack_observations(slots.spec.sensor_names, readings), info
