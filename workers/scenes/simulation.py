"""Runs a scene the way Unity's Academy would."""

import time
from dataclasses import replace

import numpy as np
from typing_extensions import override

from trainer_service.core.arrays import Array, Bools, Ints
from trainer_service.core.fragment import RowKind
from trainer_service.core.protocol import Brain
from trainer_service.core.simulation import Actions, AgentSteps, Reply, SyncEnvironment, Tick
from workers.scenes.scene import EnvParameters, Scene


class Simulation(SyncEnvironment):
    """Turns replies into ticks, applying the time limit and restarting finished episodes."""

    def __init__(
        self, scene: type[Scene], seed: int, num_areas: int = 1, target_frame_rate: int = -1
    ) -> None:
        """Build the scene with `num_areas` times its agents. The first reply must be a reset."""
        self._frame_s = 1 / target_frame_rate if target_frame_rate > 0 else 0.0
        self._next_frame_s = 0.0
        self._parameters = EnvParameters()
        self._agents = np.arange(scene.agents_per_area * num_areas, dtype=np.int32)
        self._scene = scene(len(self._agents), np.random.default_rng(seed), self._parameters)
        self._steps = np.zeros(len(self._agents), int)  # in each agent's current episode
        names = scene.names or [scene.spec.name]
        brains = [Brain(names[team % len(names)], team) for team in range(scene.teams)]
        self._specs = {brain: replace(scene.spec, name=brain.behavior) for brain in brains}
        self._team_masks = {brain: self._agents % scene.teams == brain.team for brain in brains}
        size = scene.group_size
        self._groups = self._agents // size + 1 if size else np.zeros_like(self._agents)

    @override
    def step(self, reply: Reply) -> Tick:
        if self._frame_s:
            time.sleep(max(0.0, self._next_frame_s - time.monotonic()))
            self._next_frame_s = time.monotonic() + self._frame_s
        self._parameters.update(reply.parameters)
        scene = self._scene
        endings = {}
        restarting: Ints
        if reply.reset:
            reward = np.zeros(len(self._agents))
            restarting = self._agents
        else:
            reward, terminated = scene.advance(self._gather(reply))
            self._steps += 1
            has_ended = scene.is_present & (terminated | (self._steps >= scene.max_episode_steps))
            restarting = self._agents[:0]
            if has_ended.any():
                kind = np.where(terminated, RowKind.TERMINATED, RowKind.TRUNCATED)
                endings = self._agent_steps(has_ended, kind, reward)
                scene.is_present &= ~has_ended
                restarting = self._agents_of_ended_groups()
        if len(restarting):
            scene.restart(restarting)
            scene.is_present[restarting] = True
            scene.group_reward[restarting] = 0
            reward[restarting] = 0
            self._steps[restarting] = 0
        deciding = np.full(len(self._agents), RowKind.DECISION)
        stats = scene.stats
        scene.stats = []
        return Tick(endings, self._agent_steps(scene.is_present, deciding, reward), stats)

    def _agents_of_ended_groups(self) -> Ints:
        """Return the members of the groups with nobody left. A lone agent is a group of one."""
        group_size = self._scene.group_size or 1
        is_playing = self._scene.is_present.reshape(-1, group_size).any(axis=1)  # by group
        agents: Ints = self._agents.reshape(-1, group_size)[~is_playing].ravel()
        return agents

    def _gather(self, reply: Reply) -> Actions:
        """Merge the brains' actions into one row per agent, with zeros for inactive agents."""
        spec = self._scene.spec.actions
        count = len(self._agents)
        continuous = np.zeros((count, spec.continuous_size), np.float32)
        discrete = np.zeros((count, spec.branches), np.int32)
        for brain, actions in reply.actions.items():
            rows = self._team_masks[brain] & self._scene.is_present
            if spec.continuous_size:
                continuous[rows] = actions.continuous
            if spec.branches:
                discrete[rows] = actions.discrete
        return Actions(continuous, discrete)

    def _agent_steps(self, is_listed: Bools, kind: Ints, reward: Array) -> dict[Brain, AgentSteps]:
        scene = self._scene
        by_brain = {}
        sensors = list(zip(scene.spec.observations, scene.observe(), strict=True))
        for brain, spec in self._specs.items():
            agents = self._agents[is_listed & self._team_masks[brain]]
            if len(agents):
                observations = [
                    readings[agents].astype(sensor.dtype) for sensor, readings in sensors
                ]
                by_brain[brain] = AgentSteps(
                    spec,
                    agent=agents,
                    kind=kind[agents],
                    observations=tuple(observations),
                    action_mask=scene.action_mask()[agents],
                    reward=reward[agents].astype(np.float32),
                    group_reward=scene.group_reward[agents].astype(np.float32),
                    group=self._groups[agents],
                )
        return by_brain
