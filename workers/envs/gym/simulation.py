"""Copies of a Gymnasium environment, as the agents of one behaviour."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from typing_extensions import override

from trainer_service.core.arrays import Array, Ints
from trainer_service.core.errors import CorralError
from trainer_service.core.fragment import RowKind
from trainer_service.core.protocol import Brain
from trainer_service.core.seeds import derive_seed
from trainer_service.core.simulation import AgentSteps, Reply, SyncEnvironment, Tick
from trainer_service.core.specs import BehaviorSpec
from workers.envs.gym.spaces import Actuator, sensors_of


class GymSimulation(SyncEnvironment):
    """Steps every copy at each tick, and resets the copies whose episode has ended."""

    def __init__(self, name: str, seed: int, copies: int) -> None:
        """Make one copy of the environment for each agent. The first reply must be a reset.

        Args:
            name: `ID` or `MODULE:ID`. The behaviour's name is the id without its namespace.

        Raises:
            CorralError: There is no such environment, or its spaces cannot be trained.
        """
        try:
            self._envs = [gymnasium.make(name) for _ in range(copies)]
        except Exception as error:  # This imports and runs the user's code.
            raise CorralError(
                f"Cannot make the Gymnasium environment {name!r}. {type(error).__name__}: {error}"
            ) from None
        self._seeds = {agent: derive_seed(seed, agent) for agent in range(copies)}
        self._sensors = sensors_of(self._envs[0].observation_space)
        self._actuator = Actuator(self._envs[0].action_space)
        self._brain = Brain(name.rpartition(":")[2].rpartition("/")[2])
        sensors = tuple(sensor.spec for sensor in self._sensors)
        self._spec = BehaviorSpec(self._brain.behavior, sensors, self._actuator.spec)

    @override
    def step(self, reply: Reply) -> Tick:
        agents = np.arange(len(self._envs))
        observations: list[Any] = [None] * len(agents)
        reward, kind = np.zeros(len(agents), np.float32), np.zeros(len(agents), np.uint8)
        endings, ended = {}, agents
        if not reply.reset:
            actions = map(self._actuator.action, *reply.actions[self._brain])
            for agent, (env, action) in enumerate(zip(self._envs, actions, strict=True)):
                observations[agent], step_reward, terminated, truncated, _ = env.step(action)
                reward[agent] = self._scalar_reward(step_reward)
                if terminated or truncated:
                    kind[agent] = RowKind.TERMINATED if terminated else RowKind.TRUNCATED
            if len(ended := np.flatnonzero(kind)):
                last = [observations[agent] for agent in ended]
                endings[self._brain] = self._entries(ended, kind[ended], last, reward[ended])
        for agent in ended.tolist():
            observations[agent], _ = self._envs[agent].reset(seed=self._seeds.pop(agent, None))
            reward[agent], kind[agent] = 0, RowKind.DECISION
        return Tick(endings, {self._brain: self._entries(agents, kind, observations, reward)})

    @override
    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _scalar_reward(self, reward: Any) -> float:
        try:
            return float(np.asarray(reward).item())
        except (TypeError, ValueError):
            raise CorralError(
                f"A reward must be one number, but {self._spec.name} gave {reward!r:.80}. "
                "Combine its parts with gymnasium.wrappers.TransformReward."
            ) from None

    def _entries(self, agents: Ints, kind: Ints, obs: Sequence[Any], reward: Array) -> AgentSteps:
        return AgentSteps(
            self._spec,
            agent=agents,
            kind=kind,
            observations=tuple(sensor.read(obs) for sensor in self._sensors),
            action_mask=np.ones((len(agents), self._spec.actions.choices), bool),
            reward=reward,
            group_reward=np.zeros(len(agents), np.float32),
            group=np.zeros_like(agents),
        )
