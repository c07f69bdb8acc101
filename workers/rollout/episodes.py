"""The running totals of one behaviour's episodes."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from trainer_service.core.fragment import RowKind
from trainer_service.core.protocol import Episode
from trainer_service.core.simulation import Entries


class Verdict(NamedTuple):
    """An episode that ended for good, along with its group, as a game does."""

    first_tick: int
    last_reward: float  # the agent's and its group's


@dataclass(slots=True)
class _Running:
    lesson: int
    first_tick: int
    reward: float = 0.0
    decisions: int = 1
    group: int = 0
    group_reward: float = 0.0


class EpisodeTracker:
    """Follows each agent from its first decision to its end, whether or not it is training."""

    def __init__(self) -> None:
        """Start with no agents."""
        self._running: defaultdict[int, dict[int, _Running]] = defaultdict(dict)  # by player, id
        self._finished: list[Episode] = []

    def add_decisions(self, player: int, entries: Entries, lesson: int, tick: int = 0) -> None:
        """Count decisions. The reward that comes with an episode's first belongs to no action.

        Args:
            player: Whose agents they are.
            entries: The deciding agents.
            lesson: The serial of the lesson that the player is in.
            tick: The player's.
        """
        agents = self._running[player]
        columns = entries.agent, entries.reward, entries.group, entries.group_reward
        for agent, reward, group, shared in zip(*(c.tolist() for c in columns), strict=True):
            if running := agents.get(agent):
                running.reward += reward
                running.decisions += 1
                running.group = group
                running.group_reward += shared
            else:
                agents[agent] = _Running(lesson, tick, group=group)

    def add_endings(self, player: int, entries: Entries) -> list[Verdict]:
        """Finish episodes. One without a single decision does not count.

        Args:
            player: Whose agents they are.
            entries: The agents whose episode ended.
        """
        agents, verdicts, counted = self._running[player], [], set()
        episodes = [agents.pop(agent, None) for agent in entries.agent.tolist()]
        has_groups = any(ended and ended.group for ended in episodes)
        going_on = {each.group for each in agents.values() if each.group} if has_groups else ()
        columns = (c.tolist() for c in (entries.kind, entries.reward, entries.group_reward))
        for ended, kind, reward, shared in zip(episodes, *columns, strict=True):
            if ended is None:
                continue
            is_last = ended.group not in going_on
            total = None
            if ended.group and is_last and ended.group not in counted:
                counted.add(ended.group)  # Once, or groups with many survivors would weigh more.
                total = ended.group_reward + shared
            self._finished.append(
                Episode(ended.reward + reward, ended.decisions, ended.lesson, total)
            )
            if is_last and kind == RowKind.TERMINATED:
                verdicts.append(Verdict(ended.first_tick, reward + shared))
        return verdicts

    def agents(self, player: int) -> Container[int]:
        """Return the ids of those whose episode is running.

        Args:
            player: Whose agents they are.
        """
        return self._running[player]

    def abandon(self, player: int) -> list[int]:
        """Forget a player's running episodes, and return their agents' ids.

        Args:
            player: One that was reset or lost.
        """
        return list(self._running.pop(player, ()))

    def drain(self) -> tuple[Episode, ...]:
        """Hand over the episodes that have finished since the last call."""
        finished, self._finished = self._finished, []
        return tuple(finished)
