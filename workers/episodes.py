"""The running totals of one behaviour's episodes."""

from collections import defaultdict
from dataclasses import dataclass

from trainer_service.core.conversation import Episode
from trainer_service.core.simulation import Entries


@dataclass(slots=True)
class _Running:
    lesson: int
    reward: float = 0.0
    decisions: int = 1


class EpisodeTally:
    """Follows each agent from its first decision to its end, whether or not it is training."""

    def __init__(self) -> None:
        """Start with no agents."""
        self._running: defaultdict[int, dict[int, _Running]] = defaultdict(dict)  # by player, id
        self._finished: list[Episode] = []

    def add_decisions(self, player: int, entries: Entries, lesson: int) -> None:
        """Count decisions. The reward that comes with an episode's first belongs to no action.

        Args:
            player: Whose agents they are.
            entries: The deciding agents.
            lesson: The serial of the lesson that the player is in.
        """
        agents = self._running[player]
        for agent, reward in zip(entries.agent.tolist(), entries.reward.tolist(), strict=True):
            if running := agents.get(agent):
                running.reward += reward
                running.decisions += 1
            else:
                agents[agent] = _Running(lesson)

    def add_endings(self, player: int, entries: Entries) -> None:
        """Finish episodes. One without a single decision does not count.

        Args:
            player: Whose agents they are.
            entries: The agents whose episode ended.
        """
        agents = self._running[player]
        for agent, reward in zip(entries.agent.tolist(), entries.reward.tolist(), strict=True):
            if ended := agents.pop(agent, None):
                self._finished.append(Episode(ended.reward + reward, ended.decisions, ended.lesson))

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
