"""Following each agent's episode from its first decision to its end, in training and evaluation."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from trainer_service.core.arrays import Array
from trainer_service.core.fragment import RowKind
from trainer_service.core.protocol import Contestant, EpisodeCounts
from trainer_service.core.scoring.games import Outcome
from trainer_service.core.simulation import AgentSteps

# An episode is overdue once it is this many times as long as the longest episode that has ended.
# The limit is in its player's ticks, and has bounds. The common Max Step of 5000 makes 1,000 or
# 5,000 ticks.
_OVERDUE_FACTOR = 30
_MIN_OVERDUE_TICKS = 1200
_MAX_OVERDUE_TICKS = 12_000
_LEAST_OVERDUE_FACTOR = 4  # This factor applies even if it exceeds `_MAX_OVERDUE_TICKS`.
# If a larger share of the episodes is halfway to the limit, they are more likely long than stuck,
# so the limit rises to its upper bound.
_MAX_STUCK_SHARE = 0.25
_OVERDUE_CHECK_TICKS = 50


@dataclass(slots=True, eq=False)
class GroupEpisode:
    """A group's episode. It lasts until no member is left, and takes in those that respawn.

    Attributes:
        first_member: The episode of the first agent that joined the group.
        reward: The group's return so far.
        members_reward: The sum of the ended members' own returns.
    """

    first_member: "AgentEpisode"
    running_members: int = 0
    ended_members: int = 0
    reward: float = 0.0
    members_reward: float = 0.0

    @property
    def first_tick(self) -> int:
        return self.first_member.first_tick


@dataclass(slots=True, eq=False)
class AgentEpisode:
    """One agent's episode, running or ended.

    Attributes:
        agent: The agent's id.
        number: Counts the player's episodes, in the order in which they began.
        lesson: The serial of the lesson in which the episode began.
        group_id: Unity's id of the agent's group, or 0 for no group.
        group: None for a lone agent, and for a member of a group whose episode never ends.
        shared_reward: The group's return, from the start of `group` or else of this episode.
        last_reward: The final step's reward plus its group reward.
        earlier_peak: The largest magnitude of reward plus group reward at any earlier step.
        is_overdue: Whether the episode has been given up on, and counted with its return so far.
        is_last: Whether the episode has ended, and no other member of its group is still playing.
    """

    agent: int
    number: int
    lesson: int
    first_tick: int
    group_id: int = 0
    group: GroupEpisode | None = None
    decisions: int = 1
    reward: float = 0.0
    shared_reward: float = 0.0
    last_reward: float = 0.0
    earlier_peak: float = 0.0
    is_overdue: bool = False
    is_terminated: bool = False
    is_last: bool = False

    @property
    def group_reward(self) -> float | None:
        """The group's return. Only the last member has it, or larger groups would weigh more."""
        return self.shared_reward if self.group_id and self.is_last else None

    def outcome(self, side: Hashable, contestant: Contestant | None = None) -> Outcome:
        """Describe the game that this episode has ended, as the last of its group."""
        first_tick = self.first_tick
        reward = self.reward
        if self.group:
            first_tick = self.group.first_tick
            reward = self.group.members_reward / self.group.ended_members
        total = reward + self.shared_reward
        return Outcome(
            side,
            first_tick,
            total,
            self.last_reward,
            self.earlier_peak,
            self.is_terminated,
            contestant,
        )


@dataclass(slots=True)
class _PlayerEpisodes:
    running: dict[int, AgentEpisode] = field(default_factory=dict)  # by agent
    groups: dict[int, GroupEpisode] = field(default_factory=dict)  # by Unity's group id
    endless_groups: set[int] = field(default_factory=set)
    begun: int = 0
    cut: int = 0
    tick: int = 0


class EpisodeTracker:
    """Accumulates the returns and lengths of some agents' episodes, over several players."""

    def __init__(self) -> None:
        self._players: defaultdict[int, _PlayerEpisodes] = defaultdict(_PlayerEpisodes)
        self._longest_ticks = 0
        self._ticks_since_check = 0

    def record_tick(self, player: int, tick: int) -> None:
        """Let a player's episodes age, whether or not their agents decide."""
        self._players[player].tick = tick
        self._ticks_since_check += 1

    def add_decisions(
        self, player: int, entries: AgentSteps, lesson: int, tick: int
    ) -> list[AgentEpisode]:
        """Count decisions and their rewards, and return the episodes that begin with them.

        The reward at an episode's first decision follows no action, and is ignored.
        """
        self.record_tick(player, tick)
        state = self._players[player]
        begun = []
        joining = []
        rows = _rows_of(entries.agent, entries.reward, entries.group, entries.group_reward)
        for agent, reward, group, shared_reward in rows:
            if episode := state.running.get(agent):
                episode.decisions += 1
                episode.reward += reward
                episode.shared_reward += shared_reward
                if abs(reward + shared_reward) > episode.earlier_peak:
                    episode.earlier_peak = abs(reward + shared_reward)
                if episode.group:
                    episode.group.reward = episode.shared_reward
            else:
                episode = AgentEpisode(agent, state.begun, lesson, tick)
                state.running[agent] = episode
                state.begun += 1
                begun.append(episode)
            if group and not episode.group_id:  # An agent may join after its first decision.
                episode.group_id = group
                joining.append(episode)
        for episode in joining:  # Only now are the groups' returns current.
            _join_group(state, episode)
        return begun

    def add_endings(self, player: int, entries: AgentSteps, tick: int) -> list[AgentEpisode]:
        """Finish episodes and return them. An episode without any decision is ignored."""
        state = self._players[player]
        ended = []
        rows = _rows_of(entries.agent, entries.kind, entries.reward, entries.group_reward)
        for agent, kind, reward, shared_reward in rows:
            episode = state.running.pop(agent, None)
            if episode is None:
                continue
            episode.reward += reward
            episode.shared_reward += shared_reward
            episode.last_reward = reward + shared_reward
            episode.is_terminated = kind == RowKind.TERMINATED
            episode.is_last = _leave_group(state, episode)
            first_tick = episode.first_tick
            if episode.is_last and episode.group:
                first_tick = episode.group.first_tick
            self._longest_ticks = max(self._longest_ticks, tick - first_tick)
            ended.append(episode)
        return ended

    def take_overdue(self) -> list[tuple[int, AgentEpisode]]:
        """Return the episodes that have become overdue, with their players. They keep running."""
        if self._ticks_since_check < _OVERDUE_CHECK_TICKS:
            return []
        self._ticks_since_check = 0
        least = _LEAST_OVERDUE_FACTOR * self._longest_ticks
        usual = min(_OVERDUE_FACTOR * self._longest_ticks, _MAX_OVERDUE_TICKS)
        limit = max(_MIN_OVERDUE_TICKS, usual, least)
        for state in self._players.values():
            _dissolve_endless_groups(state, limit)
        ages = [
            (state.tick - episode.first_tick, player, episode)
            for player, state in self._players.items()
            for episode in state.running.values()
        ]
        old_count = sum(age > limit / 2 and not episode.is_overdue for age, _, episode in ages)
        if old_count == len(ages) or old_count > max(1, _MAX_STUCK_SHARE * len(ages)):
            limit = max(_MAX_OVERDUE_TICKS, least)
        overdue = [
            (player, episode)
            for age, player, episode in ages
            if age > limit and not episode.is_overdue
        ]
        for _, episode in overdue:
            episode.is_overdue = True
        return overdue

    def counts(self, player: int) -> EpisodeCounts:
        return EpisodeCounts(self._players[player].begun, self._players[player].cut)

    def running(self, player: int) -> dict[int, AgentEpisode]:
        """Return a player's running episodes by agent id."""
        return self._players[player].running

    def first_ticks(self, player: int) -> set[int]:
        """Return when the games of a player's running episodes began, unless they are overdue."""
        episodes = self.running(player).values()
        return {(each.group or each).first_tick for each in episodes if not each.is_overdue}

    def abandon(self, player: int) -> list[int]:
        """Drop the running episodes of a reset or lost player, and return the agents' ids."""
        state = self._players[player]
        agents = list(state.running)
        state.running.clear()
        state.groups.clear()
        state.cut = state.begun
        return agents

    def disown_running(self) -> None:
        """Keep the running episodes out of scores, since a new learner has not seen them begin."""
        for state in self._players.values():
            state.cut = state.begun


def _rows_of(*columns: Array) -> Iterator[tuple[Any, ...]]:
    """Iterate over plain Python numbers, which is much faster than indexing the arrays."""
    return zip(*[column.tolist() for column in columns], strict=True)


def _join_group(state: _PlayerEpisodes, episode: AgentEpisode) -> None:
    if episode.group_id in state.endless_groups:
        return
    if episode.group_id not in state.groups:
        state.groups[episode.group_id] = GroupEpisode(episode, reward=episode.shared_reward)
    episode.group = state.groups[episode.group_id]
    episode.group.running_members += 1
    episode.shared_reward = episode.group.reward


def _leave_group(state: _PlayerEpisodes, episode: AgentEpisode) -> bool:
    """Return whether no member is left."""
    group = episode.group
    if group is None:
        return True
    group.running_members -= 1
    group.ended_members += 1
    group.members_reward += episode.reward
    group.reward = episode.shared_reward
    if not group.running_members:
        del state.groups[episode.group_id]
    return not group.running_members


def _dissolve_endless_groups(state: _PlayerEpisodes, limit: int) -> None:
    """Dissolve groups whose members come and go for ever, and keep running episodes out of scores.

    Such a group is older than `limit` ticks, and has a member that joined late.
    """
    for group_id, group in list(state.groups.items()):
        if state.tick - group.first_tick <= limit:
            continue
        members = [each for each in state.running.values() if each.group is group]
        if any(each.first_tick > group.first_tick + limit / 2 for each in members):
            del state.groups[group_id]
            state.endless_groups.add(group_id)
            state.cut = state.begun
            for episode in members:
                episode.group = None
