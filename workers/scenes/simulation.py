"""Runs a scene the way Unity's Academy would."""

import numpy as np
from typing_extensions import override

from trainer_service.core.arrays import Array, Ints
from trainer_service.core.fragment import RowKind
from trainer_service.core.simulation import Brain, Entries, Reply, Steppable, Tick
from workers.scenes.scene import Parameters, Scene


class Simulation(Steppable):
    """Turns replies into ticks: it applies the time limit and restarts finished episodes."""

    def __init__(self, scene: type[Scene], seed: int, num_areas: int = 1) -> None:
        """Build the scene. The first reply must be a reset.

        Args:
            scene: The task.
            seed: For its randomness.
            num_areas: Multiplies its number of agents.
        """
        self._parameters = Parameters()
        self._agents = np.arange(scene.agents_per_area * num_areas, dtype=np.int32)
        self._scene = scene(len(self._agents), np.random.default_rng(seed), self._parameters)
        self._brain = Brain(scene.spec.name)
        self._ages = np.zeros(len(self._agents), int)

    @override
    def step(self, reply: Reply) -> Tick:
        self._parameters.update(reply.parameters)
        scene, endings = self._scene, {}
        if reply.reset:
            reward, ended = np.zeros(len(self._agents)), self._agents
        else:
            reward, terminated = scene.advance(reply.actions[self._brain])
            self._ages += 1
            ended = self._agents[terminated | (self._ages >= scene.max_episode_steps)]
            if len(ended):
                kind = np.where(terminated[ended], RowKind.TERMINATED, RowKind.TRUNCATED)
                endings[self._brain] = self._entries(ended, kind, reward)
        if len(ended):
            scene.restart(ended)
            self._ages[ended] = reward[ended] = 0
        deciding = np.full(len(self._agents), RowKind.DECISION)
        stats, scene.stats = scene.stats, []
        return Tick(endings, {self._brain: self._entries(self._agents, deciding, reward)}, stats)

    def _entries(self, agents: Ints, kind: Ints, reward: Array) -> Entries:
        sensors = zip(self._scene.spec.observations, self._scene.observe(), strict=True)
        return Entries(
            self._scene.spec,
            agent=agents,
            kind=kind,
            observations=tuple(readings[agents].astype(s.dtype) for s, readings in sensors),
            action_mask=self._scene.action_mask()[agents],
            reward=reward[agents].astype(np.float32),
            group_reward=np.zeros(len(agents), np.float32),
            group=np.zeros_like(agents),
        )
