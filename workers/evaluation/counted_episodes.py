"""Choosing which of a brain's episodes count in an evaluation, and collecting their results."""

from collections import defaultdict
from itertools import count
from typing import NamedTuple

import numpy as np

from trainer_service.core.fragment import RowKind
from trainer_service.core.simulation import AgentSteps
from workers.rollout.episodes import EpisodeTracker


class CountedEpisode(NamedTuple):
    """One agent's finished episode.

    Attributes:
        group_reward: Only on the episode with which its group ended.
        trial: The same number for the members of one group, whose results are not independent.
        result: 1 for a win, 0.5 for a draw and 0 for a loss, by the sign of the last rewards. Max
            Step is a draw. None if its group played on.
    """

    reward: float
    decisions: int
    group_reward: float | None
    trial: int
    result: float | None


class CountedEpisodes:
    """Counts the first episodes to begin, since the first to end would be the shortest."""

    def __init__(self, wanted: int, *, counts_groups: bool) -> None:
        """Under `counts_groups`, a whole group is one of the `wanted`, as it is one game."""
        self.finished: list[CountedEpisode] = []
        self._to_start, self._counts_groups = wanted, counts_groups
        self._tracker, self._trials = EpisodeTracker(), count()
        self._running = defaultdict[int, dict[int, int]](dict)  # groups, by player and agent
        self._trial_of_agent: dict[tuple[int, int], int] = {}
        self._trial_of_group: dict[tuple[int, int], int] = {}

    @property
    def is_complete(self) -> bool:
        return self._to_start <= 0 and not self._trial_of_agent

    def add_decisions(self, player: int, entries: AgentSteps) -> None:
        running, begun_groups = self._tracker.agents(player), set()
        for agent, group in zip(entries.agent.tolist(), entries.group.tolist(), strict=True):
            trial = self._trial_of_group.get((player, group))
            joins = trial is not None and (self._counts_groups or group in begun_groups)
            if agent in running or not (joins or self._to_start > 0):
                continue
            self._to_start -= not (joins and self._counts_groups)
            if trial is None:
                trial = next(self._trials)
                if group:
                    self._trial_of_group[player, group] = trial
                    begun_groups.add(group)
            self._trial_of_agent[player, agent], self._running[player][agent] = trial, group
        self._tracker.add_decisions(player, entries, lesson=0)

    def add_endings(self, player: int, entries: AgentSteps) -> None:
        running = self._tracker.agents(player)
        ended = entries.select(np.array([agent in running for agent in entries.agent.tolist()]))
        self._tracker.add_endings(player, ended)
        signs = np.sign(ended.reward + ended.group_reward) * (ended.kind == RowKind.TERMINATED)
        columns = ended.agent.tolist(), self._tracker.drain(), signs.tolist()
        for agent, (reward, decisions, _, group_reward), sign in zip(*columns, strict=True):
            if (trial := self._trial_of_agent.pop((player, agent), None)) is None:
                continue
            group = self._running[player].pop(agent)
            if is_over := not group or group_reward is not None:
                self._trial_of_group.pop((player, group), None)
            result = (sign + 1) / 2 if is_over else None
            self.finished.append(CountedEpisode(reward, decisions, group_reward, trial, result))
