"""Choosing which of a brain's episodes count in an evaluation, and collecting their results."""

from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from trainer_service.core.fragment import RowKind
from trainer_service.core.simulation import AgentSteps


class CountedEpisode(NamedTuple):
    """One agent's finished episode.

    Attributes:
        group_reward: Only on the last episode of a group's trial.
        trial: The same number for the members of one group, whose results are not independent.
        result: Only on the last episode of a trial: 1 for a win, 0.5 for a draw and 0 for a loss,
            by the sign of the last rewards. Max Step is a draw.
    """

    reward: float
    decisions: int
    group_reward: float | None
    trial: int
    result: float | None


@dataclass
class _Trial:
    """A lone agent's episode, or a group's.

    A group's takes in new members while any of its first is left, so that it ends even if they
    respawn one at a time.
    """

    number: int
    is_group: bool
    members: int = 0
    first_members: int = 0


@dataclass
class _RunningEpisode:
    trial: _Trial
    is_first_member: bool
    reward: float = 0.0
    group_reward: float = 0.0
    decisions: int = 1


class CountedEpisodes:
    """Counts the first episodes to begin, since the first to end would be the shortest."""

    def __init__(self, wanted: int, *, counts_groups: bool) -> None:
        """Under `counts_groups`, a whole group is one of the `wanted`, as it is one game."""
        self.finished: list[CountedEpisode] = []
        self._to_start, self._counts_groups, self._numbers = wanted, counts_groups, count()
        self._running: dict[tuple[int, int], _RunningEpisode | None] = {}  # by player and agent
        self._trials: dict[tuple[int, int], _Trial] = {}  # by player and group

    @property
    def is_complete(self) -> bool:
        return self._to_start <= 0 and not any(self._running.values())

    def add_decisions(self, player: int, entries: AgentSteps) -> None:
        begun_groups = set[int]()
        columns = entries.agent, entries.group, entries.reward, entries.group_reward
        for agent, group, reward, group_reward in zip(*(c.tolist() for c in columns), strict=True):
            if (player, agent) not in self._running:  # A first reward follows no action.
                self._running[player, agent] = self._begin(player, group, begun_groups)
            elif episode := self._running[player, agent]:
                episode.reward += reward
                episode.group_reward += group_reward
                episode.decisions += 1

    def add_endings(self, player: int, entries: AgentSteps) -> None:
        columns = entries.agent, entries.kind, entries.reward, entries.group_reward
        for agent, kind, reward, group_reward in zip(*(c.tolist() for c in columns), strict=True):
            if (episode := self._running.pop((player, agent), None)) is None:
                continue
            trial, last = episode.trial, (reward + group_reward) * (kind == RowKind.TERMINATED)
            trial.members -= 1
            trial.first_members -= episode.is_first_member
            result = None if trial.members else 1.0 if last > 0 else 0.0 if last < 0 else 0.5
            is_groups_last = trial.is_group and not trial.members
            shared = episode.group_reward + group_reward if is_groups_last else None
            self.finished.append(
                CountedEpisode(
                    episode.reward + reward, episode.decisions, shared, trial.number, result
                )
            )

    def _begin(self, player: int, group: int, begun_groups: set[int]) -> _RunningEpisode | None:
        trial = self._trials.get((player, group))
        if trial is not None and trial.first_members:
            if not (self._to_start > 0 or self._counts_groups or group in begun_groups):
                return None
            self._to_start -= not self._counts_groups
        elif self._to_start > 0:
            trial, self._to_start = _Trial(next(self._numbers), bool(group)), self._to_start - 1
            if group:
                self._trials[player, group] = trial
                begun_groups.add(group)
        else:
            return None
        is_first = not group or group in begun_groups
        trial.members += 1
        trial.first_members += is_first
        return _RunningEpisode(trial, is_first)
