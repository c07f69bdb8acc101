"""Any scene, as a PettingZoo `ParallelEnv`."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from gymnasium import Space
from pettingzoo import ParallelEnv
from typing_extensions import override

from corral.envs import spaces
from corral.envs.build import Build, Parameters, neutral_actions
from corral.envs.values import mask_info, observations_at, unpack_actions
from trainer_service.core.errors import CorralError
from trainer_service.core.fragment import RowKind
from trainer_service.core.protocol import Brain
from trainer_service.core.simulation import Actions, AgentSteps
from trainer_service.core.specs import BehaviorSpec


@dataclass
class _Agent:
    name: str
    observation: Any
    info: dict[str, Any]
    reward: float = 0.0
    kind: int = RowKind.DECISION


class UnityParallelEnv(ParallelEnv[str, Any, Any]):  # type: ignore[misc]  # It is untyped.
    """Each agent plays one episode between two resets, and then gets neutral actions.

    Agents are named `Behavior_0`, `Behavior_1` and so on, as they first appear. A name stays with
    its team over all resets. A step lasts until any agent decides or ends. The others keep their
    observation, and their info's `needs_action` is false.
    """

    def __init__(self, build: Build) -> None:
        self.metadata = {"name": "corral", "render_modes": []}
        self.render_mode = None
        self._build = build
        self.possible_agents: list[str] = []
        self.observation_spaces: dict[str, Space[Any]] = {}
        self.action_spaces: dict[str, Space[Any]] = {}
        self._names: defaultdict[Brain, list[str]] = defaultdict(list)
        self._restart()

    @override
    def observation_space(self, agent: str) -> Space[Any]:
        return self.observation_spaces[agent]

    @override
    def action_space(self, agent: str) -> Space[Any]:
        return self.action_spaces[agent]

    @override
    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        self._build.reset(seed, options)
        self._restart()
        observations = {each.name: each.observation for each in self._live.values()}
        return observations, {each.name: each.info for each in self._live.values()}

    @override
    def step(self, actions: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        if not self._live:
            return {}, {}, {}, {}, {}
        decisions = self._build.tick.decisions.items()
        reply = {brain: self._gather(brain, entries, actions) for brain, entries in decisions}
        for agent in self._live.values():
            agent.reward = 0.0
            agent.info = agent.info | {"needs_action": False}
        while True:
            self._build.step(reply)
            ended = self._read_endings()
            has_decisions = self._read_decisions()
            if ended or has_decisions:
                break
            reply = {}
        self.agents = [each.name for each in self._live.values()]
        reported = [*ended, *self._live.values()]
        return (
            {each.name: each.observation for each in reported},
            {each.name: each.reward for each in reported},
            {each.name: each.kind == RowKind.TERMINATED for each in reported},
            {each.name: each.kind == RowKind.TRUNCATED for each in reported},
            {each.name: each.info for each in reported},
        )

    def set_parameters(self, parameters: Parameters) -> None:
        """Send environment parameters with the next step."""
        self._build.set_parameters(parameters)

    @override
    def close(self) -> None:
        self._build.close()

    def _restart(self) -> None:
        self._live: dict[tuple[Brain, int], _Agent] = {}
        self._finished: set[tuple[Brain, int]] = set()
        self._counts: Counter[Brain] = Counter()  # of the names that each team has given out
        self._read_decisions()
        self.agents = [each.name for each in self._live.values()]

    def _gather(self, brain: Brain, entries: AgentSteps, by_name: dict[str, Any]) -> Actions:
        actions = neutral_actions(entries)
        for row, number in enumerate(entries.agent.tolist()):
            if agent := self._live.get((brain, number)):
                if agent.name not in by_name:
                    raise CorralError(f"{agent.name} needs an action.")
                own = unpack_actions(by_name[agent.name], entries.spec.actions, rows=1)
                actions.continuous[row] = own.continuous[0]
                actions.discrete[row] = own.discrete[0]
        return actions

    def _read_endings(self) -> list[_Agent]:
        ended = []
        for brain, entries in self._build.tick.endings.items():
            for row, number in enumerate(entries.agent.tolist()):
                if agent := self._live.pop((brain, number), None):
                    self._finished.add((brain, number))
                    ended.append(_read_agent(agent.name, brain, entries, row))
        return ended

    def _read_decisions(self) -> bool:
        """Record the tick's decisions, and return whether any is a live agent's."""
        has_decisions = False
        for brain, entries in sorted(self._build.tick.decisions.items()):
            for row, number in enumerate(entries.agent.tolist()):
                key = (brain, number)
                if key in self._finished:
                    continue
                if key in self._live:
                    agent = _read_agent(self._live[key].name, brain, entries, row)
                else:
                    name = self._name_new_agent(brain, entries.spec)
                    agent = _read_agent(name, brain, entries, row)
                    agent.reward = 0.0  # A first reward follows no action.
                self._live[key] = agent
                has_decisions = True
        return has_decisions

    def _name_new_agent(self, brain: Brain, spec: BehaviorSpec) -> str:
        """Give out the team's next name that is unused since the reset, or else a new name."""
        names = self._names[brain]
        index = self._counts[brain]
        self._counts[brain] += 1
        if index == len(names):
            teams = [other for other in self._names if other.behavior == spec.name]
            taken = sum(len(self._names[team]) for team in teams)
            name = f"{spec.name}_{taken}"
            names.append(name)
            self.possible_agents.append(name)
            self.observation_spaces[name] = spaces.observation_space(spec)
            self.action_spaces[name] = spaces.action_space(spec)
        return names[index]


def _read_agent(name: str, brain: Brain, entries: AgentSteps, row: int) -> _Agent:
    kind = int(entries.kind[row])
    group_reward = float(entries.group_reward[row])
    info = {
        **mask_info(entries.action_mask[row], entries.spec.actions),
        "behavior": brain.behavior,
        "team": brain.team,
        "group": int(entries.group[row]),
        "group_reward": group_reward,
        "needs_action": kind == RowKind.DECISION,
    }
    reward = float(entries.reward[row]) + group_reward
    return _Agent(name, observations_at(entries, [row])[0], info, reward, kind)
