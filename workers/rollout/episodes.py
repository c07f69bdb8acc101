"""Per-agent state that lasts for one episode: running returns and recurrent memory."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trainer_service.core.arrays import Floats, Ints
from trainer_service.core.fragment import RowKind
from trainer_service.core.protocol import Episode
from trainer_service.core.simulation import AgentSteps


class GameEnd(NamedTuple):
    """A terminated episode whose group has also ended, and which self-play can count as a game."""

    first_tick: int
    last_reward: float  # the agent's reward plus the group reward


@dataclass(slots=True)
class _RunningEpisode:
    lesson: int
    first_tick: int
    reward: float = 0.0
    decisions: int = 1
    group: int = 0
    group_reward: float = 0.0


class EpisodeTracker:
    """Accumulates each agent's return and length, whether or not its behaviour is training."""

    def __init__(self) -> None:
        self._running = defaultdict[int, dict[int, _RunningEpisode]](dict)  # by player and agent
        self._finished: list[Episode] = []

    def add_decisions(self, player: int, entries: AgentSteps, lesson: int, tick: int = 0) -> None:
        """Count decisions and their rewards, in the lesson whose serial is `lesson`.

        The reward at an episode's first decision follows no action, and is ignored.
        """
        agents = self._running[player]
        columns = entries.agent, entries.reward, entries.group, entries.group_reward
        for agent, reward, group, shared_reward in zip(*(c.tolist() for c in columns), strict=True):
            if running := agents.get(agent):
                running.reward += reward
                running.decisions += 1
                running.group = group
                running.group_reward += shared_reward
            else:
                agents[agent] = _RunningEpisode(lesson, tick, group=group)

    def add_endings(self, player: int, entries: AgentSteps) -> list[GameEnd]:
        """Finish episodes. An episode without any decision is ignored."""
        agents, game_ends, counted = self._running[player], [], set()
        episodes = [agents.pop(agent, None) for agent in entries.agent.tolist()]
        has_groups = any(ended and ended.group for ended in episodes)
        active_groups = {each.group for each in agents.values() if each.group} if has_groups else ()
        columns = (c.tolist() for c in (entries.kind, entries.reward, entries.group_reward))
        for ended, kind, reward, shared_reward in zip(episodes, *columns, strict=True):
            if ended is None:
                continue
            is_last = ended.group not in active_groups
            total = None
            if ended.group and is_last and ended.group not in counted:
                counted.add(ended.group)  # Once, or groups with many survivors would weigh more.
                total = ended.group_reward + shared_reward
            self._finished.append(
                Episode(ended.reward + reward, ended.decisions, ended.lesson, total)
            )
            if is_last and kind == RowKind.TERMINATED:
                game_ends.append(GameEnd(ended.first_tick, reward + shared_reward))
        return game_ends

    def agents(self, player: int) -> Container[int]:
        """Return the ids of a player's agents whose episode is running."""
        return self._running[player]

    def abandon(self, player: int) -> list[int]:
        """Drop the running episodes of a reset or lost player, and return the agents' ids."""
        return list(self._running.pop(player, ()))

    def drain(self) -> tuple[Episode, ...]:
        """Return the episodes that have finished since the last call."""
        finished, self._finished = self._finished, []
        return tuple(finished)


class AgentMemories:
    """Each agent's recurrent memory, which lasts until its episode ends, across new weights.

    `size` is M, which is 0 for a policy without memory.
    """

    def __init__(self, size: int) -> None:
        self.size, self._zeros = size, np.zeros(size, np.float32)
        self._by_player: defaultdict[int, dict[int, Floats]] = defaultdict(dict)  # then by agent

    def get(self, player: int, agents: Ints) -> Floats:
        """Return the agents' memory, [R, M], which is zeros at an episode's first decision."""
        by_agent = self._by_player[player]
        return np.array([by_agent.get(agent, self._zeros) for agent in agents.tolist()])

    def put(self, player: int, agents: Ints, memory: Floats) -> None:
        """Store the agents' memory, [R, M]."""
        self._by_player[player].update(zip(agents.tolist(), memory, strict=True))

    def forget(self, player: int, agents: Ints | None = None) -> None:
        """Drop the memory of the given agents, or of all the player's agents."""
        by_agent = self._by_player[player]
        for agent in list(by_agent) if agents is None else agents.tolist():
            by_agent.pop(agent, None)
