"""Copies of a Gymnasium environment, as the agents of one behaviour."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector.utils import iterate
from typing_extensions import override

from trainer_service.core.arrays import Array, Ints
from trainer_service.core.errors import CorralError
from trainer_service.core.fragment import RowKind
from trainer_service.core.protocol import Brain
from trainer_service.core.seeds import derive_seed
from trainer_service.core.simulation import Actions, AgentSteps, Reply, SyncEnvironment, Tick
from trainer_service.core.specs import BehaviorSpec
from workers.envs.gym.spaces import Actuator, sensors_of

_Env = gymnasium.Env[Any, Any]
_VectorEnv = gymnasium.vector.VectorEnv[Any, Any, Any]
_LEAST_VECTOR_COPIES = 8  # With fewer, a loop is as fast.


def make_simulation(name: str, seed: int, copies: int) -> SyncEnvironment:
    """Make one copy of the environment for each agent. The first reply must be a reset.

    Args:
        name: `ID` or `MODULE:ID`. The behaviour's name is the id without its namespace.

    Raises:
        CorralError: There is no such environment, or its spaces cannot be trained.
    """
    try:
        first = gymnasium.make(name)
        vector = _make_vector(first, copies)
        others = [] if vector else [gymnasium.make(name) for _ in range(copies - 1)]
    except Exception as error:  # This imports and runs the user's code.
        raise CorralError(
            f"Cannot make the Gymnasium environment {name!r}. {type(error).__name__}: {error}"
        ) from None
    env_id = name.rpartition(":")[2]
    brain = Brain(env_id.rpartition("/")[2])
    if vector is None:
        return _SeparateCopies(brain, [first, *others], seed)
    first.close()
    return _VectorCopies(brain, first, vector, seed)


def _make_vector(single: _Env, copies: int) -> _VectorEnv | None:
    """Make the id's own vector environment, if it has one that is the same task."""
    spec = single.spec
    if copies < _LEAST_VECTOR_COPIES or spec is None or not spec.vector_entry_point:
        return None
    try:
        vector = gymnasium.make_vec(spec.id, copies, "vector_entry_point")
    except Exception:  # It may need another library, or be unable to apply the id's wrappers.
        return None
    # A vector environment may be another task: Atari's also resizes and stacks the frames.
    if (
        vector.single_observation_space == single.observation_space
        and vector.single_action_space == single.action_space
        and getattr(vector.metadata.get("autoreset_mode"), "name", None) == "NEXT_STEP"
    ):
        return vector
    vector.close()
    return None


class _Copies(SyncEnvironment):
    def __init__(self, brain: Brain, example: _Env) -> None:
        self._brain = brain
        self._sensors = sensors_of(example.observation_space)
        self._actuator = Actuator(example.action_space)
        sensors = tuple(sensor.spec for sensor in self._sensors)
        self._spec = BehaviorSpec(brain.behavior, sensors, self._actuator.spec)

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


class _VectorCopies(_Copies):
    """A copy whose episode has ended skips one tick, in which the vector environment resets it."""

    def __init__(self, brain: Brain, example: _Env, vector: _VectorEnv, seed: int) -> None:
        super().__init__(brain, example)
        self._vector = vector
        self._seed: int | None = seed  # for the first reset only
        self._deciding = np.arange(vector.num_envs)
        sizes = self._spec.actions
        self._actions = Actions(
            np.zeros((vector.num_envs, sizes.continuous_size), np.float32),
            np.zeros((vector.num_envs, sizes.branches), np.int32),
        )

    @override
    def step(self, reply: Reply) -> Tick:
        vector = self._vector
        reward = np.zeros(vector.num_envs, np.float32)
        kind = np.zeros(vector.num_envs, np.uint8)
        if reply.reset:
            batch, _ = vector.reset(seed=self._seed)
            self._seed = None
        else:
            if self._brain in reply.actions:  # No copy decides if all have just ended.
                chosen = reply.actions[self._brain]
                self._actions.continuous[self._deciding] = chosen.continuous
                self._actions.discrete[self._deciding] = chosen.discrete
            actions = self._actuator.batch(self._actions)
            batch, reward[:], terminated, truncated, _ = vector.step(actions)
            kind[np.asarray(truncated)] = RowKind.TRUNCATED
            kind[np.asarray(terminated)] = RowKind.TERMINATED
        observations = list(iterate(vector.observation_space, batch))

        def by_brain(agents: Ints) -> dict[Brain, AgentSteps]:
            if len(agents) == 0:
                return {}
            seen = [observations[agent] for agent in agents.tolist()]
            return {self._brain: self._entries(agents, kind[agents], seen, reward[agents])}

        ended = np.flatnonzero(kind)  # RowKind.DECISION is 0.
        self._deciding = np.flatnonzero(kind == 0)
        return Tick(by_brain(ended), by_brain(self._deciding))

    @override
    def close(self) -> None:
        self._vector.close()


class _SeparateCopies(_Copies):
    """Steps every copy at each tick, and resets the copies whose episode has ended."""

    def __init__(self, brain: Brain, envs: Sequence[_Env], seed: int) -> None:
        super().__init__(brain, envs[0])
        self._envs = envs
        # Each seed is for its copy's first reset only.
        self._seeds = {agent: derive_seed(seed, agent) for agent in range(len(envs))}

    @override
    def step(self, reply: Reply) -> Tick:
        agents = np.arange(len(self._envs))
        observations: list[Any] = [None] * len(agents)
        reward = np.zeros(len(agents), np.float32)
        kind = np.zeros(len(agents), np.uint8)
        endings = {}
        ended = agents
        if not reply.reset:
            actions = self._actuator.by_agent(reply.actions[self._brain])
            for agent, (env, action) in enumerate(zip(self._envs, actions, strict=True)):
                observations[agent], step_reward, terminated, truncated, _ = env.step(action)
                reward[agent] = self._scalar_reward(step_reward)
                if terminated or truncated:
                    kind[agent] = RowKind.TERMINATED if terminated else RowKind.TRUNCATED
            ended = np.flatnonzero(kind)
            if len(ended):
                last = [observations[agent] for agent in ended]
                endings[self._brain] = self._entries(ended, kind[ended], last, reward[ended])
        for agent in ended.tolist():
            observations[agent], _ = self._envs[agent].reset(seed=self._seeds.pop(agent, None))
            reward[agent] = 0
            kind[agent] = RowKind.DECISION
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
