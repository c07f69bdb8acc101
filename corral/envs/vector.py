"""A behaviour's agents, as a Gymnasium `VectorEnv`."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from typing_extensions import override

from corral.envs import spaces
from corral.envs.build import Build, Parameters
from corral.envs.slots import AgentSlots, Outcome
from corral.envs.values import pack_observations, unpack_actions
from trainer_service.core.arrays import Array, Bools
from trainer_service.core.errors import CorralError
from workers.rollout.validation import first_allowed_actions


class UnityVectorEnv(VectorEnv[Any, Any, Any]):
    """Unity cannot hold one agent still, so an episode that ends is reset in the same step."""

    def __init__(self, build: Build, behavior: str | None) -> None:
        self._build = build
        self._slots = AgentSlots(build, behavior)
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
        unpacked = unpack_actions(actions, self._slots.spec.actions, self.num_envs)
        reward, terminated, truncated, final = self._slots.step(unpacked)
        observations, infos = self._observe()
        if final:  # as `VectorEnv._add_info` would, but for all slots at once
            infos["final_obs"] = np.fromiter(map(final.get, range(self.num_envs)), object)
            infos["_final_obs"] = terminated | truncated
            infos["final_info"] = {}
            infos["_final_info"] = terminated | truncated
        return observations, reward, terminated, truncated, infos

    def set_parameters(self, parameters: Parameters) -> None:
        """Send environment parameters with the next step."""
        self._build.set_parameters(parameters)

    @override
    def close_extras(self, **_options: Any) -> None:
        self._build.close()

    def _observe(self) -> tuple[Any, dict[str, Any]]:
        slots = self._slots
        infos = {}
        if slots.spec.actions.branches:
            infos = {"action_mask": slots.action_mask(), "_action_mask": np.ones(slots.count, bool)}
        return pack_observations(slots.spec.sensor_names, slots.observations()), infos


class NextStepVectorEnv(UnityVectorEnv):
    """Shows an episode's last observation, and ignores that agent's next action.

    The other agents must move meanwhile, and Unity cannot hold one agent still. So the agent begins
    its new episode with a neutral action, and that step's reward is added to the next step's.
    """

    def __init__(self, build: Build, behavior: str | None) -> None:
        super().__init__(build, behavior)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self._has_ended = np.zeros(self.num_envs, bool)
        self._unreported_reward = np.zeros(self.num_envs, np.float32)

    @override
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        first = super().reset(seed=seed, options=options)
        self._has_ended[:] = False
        self._unreported_reward[:] = 0
        return first

    @override
    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        is_resetting = self._has_ended
        outcome = self._step_agents(actions, is_resetting)
        has_ended = outcome.terminated | outcome.truncated
        reward = np.where(is_resetting, 0, outcome.reward + self._unreported_reward)
        # An episode that the neutral action has ended is never shown.
        self._unreported_reward = np.where(is_resetting & ~has_ended, outcome.reward, 0)
        self._has_ended = has_ended & ~is_resetting
        observations, infos = self._observe()
        for slot in np.flatnonzero(self._has_ended).tolist():
            _write_observation(observations, slot, outcome.final_observations[slot])
        terminated = outcome.terminated & ~is_resetting
        truncated = outcome.truncated & ~is_resetting
        return observations, reward, terminated, truncated, infos

    def _step_agents(self, actions: Any, is_resetting: Bools) -> Outcome:
        spec = self._slots.spec.actions
        unpacked = unpack_actions(actions, spec, self.num_envs)
        if is_resetting.all():  # Nobody has to move, so no first decision is lost.
            return Outcome.empty(self.num_envs)
        first_allowed = first_allowed_actions(self._slots.action_mask().astype(bool), spec)
        unpacked.continuous[is_resetting] = 0
        unpacked.discrete[is_resetting] = first_allowed[is_resetting]
        return self._slots.step(unpacked)


def choose_vector_env(autoreset_mode: AutoresetMode | str) -> type[UnityVectorEnv]:
    """Raise `CorralError` for a mode that Unity cannot follow."""
    if autoreset_mode in (AutoresetMode.SAME_STEP, AutoresetMode.SAME_STEP.value):
        return UnityVectorEnv
    if autoreset_mode in (AutoresetMode.NEXT_STEP, AutoresetMode.NEXT_STEP.value):
        return NextStepVectorEnv
    raise CorralError(
        f"Unity restarts an agent itself, so autoreset_mode is 'SameStep' or 'NextStep', not "
        f"{autoreset_mode!r}."
    )


def _write_observation(batch: Any, slot: int, observation: Any) -> None:
    if isinstance(batch, dict):
        for key, readings in batch.items():
            readings[slot] = observation[key]
    else:
        batch[slot] = observation
