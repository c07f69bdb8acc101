"""Following each agent's episode from its first decision to its end, in training and evaluation."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from trainer_service.core.fragment import RowKind
from trainer_service.core.games import Outcome
from trainer_service.core.protocol import EpisodeCounts
from trainer_service.core.simulation import AgentSteps

# An episode is overdue after so many of its player's ticks. Max Step 5000 with a Decision Period of
# 5 is common, and makes 1,000 decisions.
_OVERDUE_TICKS = 1200
_OVERDUE_FACTOR = 4  # times the longest episode that has ended, if that is more
# If many episodes are overdue, they are more likely long than stuck, and get more time.
_MAX_STUCK_SHARE = 0.25
_LONG_EPISODE_FACTOR = 10
_OVERDUE_CHECK_TICKS = 50


@dataclass(slots=True, eq=False)
class GroupEpisode:
    """The episodes of a group's members, taken together.

    It takes in new members while any of its first is left, so that it ends even if they respawn
    one at a time.
    """

    first_tick: int
    running_members: int = 0
    first_members: int = 0
    ended_members: int = 0
    reward_sum: float = 0.0  # of the ended members


@dataclass(slots=True, eq=False)
class AgentEpisode:
    """One agent's episode, running or ended.

    Attributes:
        number: Among its player's episodes, in the order in which they began.
        lesson: The serial of the lesson in which it began.
        last_reward: With the group's, like `earlier_peak`, the largest size of an earlier one.
        is_overdue: Whether it has been given up on, and counted with its return so far.
        is_last: Whether it has ended, and so have those of its group.
    """

    number: int
    lesson: int
    first_tick: int
    group: GroupEpisode | None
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
        """Only the last member carries it, or groups with many survivors would weigh more."""
        return self.shared_reward if self.group and self.is_last else None

    def outcome(self, side: Hashable) -> Outcome:
        """Describe the game that this episode has ended, as the last of its group."""
        first_tick, reward = self.first_tick, self.reward
        if self.group:
            first_tick = self.group.first_tick
            reward = self.group.reward_sum / self.group.ended_members
        total = reward + self.shared_reward
        return Outcome(
            side, first_tick, total, self.last_reward, self.earlier_peak, self.is_terminated
        )


@dataclass(slots=True)
class _PlayerEpisodes:
    running: dict[int, AgentEpisode] = field(default_factory=dict)  # by agent
    groups: dict[int, GroupEpisode] = field(default_factory=dict)  # by Unity's group id
    begun: int = 0
    cut: int = 0
    tick: int = 0


class EpisodeTracker:
    """Accumulates the returns and lengths of some agents' episodes, over several players."""

    def __init__(self) -> None:
        self._players = defaultdict[int, _PlayerEpisodes](_PlayerEpisodes)
        self._longest_ticks = 0
        self._ticks_since_check = 0

    def add_decisions(
        self, player: int, entries: AgentSteps, lesson: int, tick: int
    ) -> list[AgentEpisode]:
        """Count decisions and their rewards, and return the episodes that begin with them.

        The reward at an episode's first decision follows no action, and is ignored.
        """
        state = self._players[player]
        state.tick = tick
        self._ticks_since_check += 1
        begun = []
        columns = entries.agent, entries.reward, entries.group, entries.group_reward
        for agent, reward, group, shared_reward in zip(*(c.tolist() for c in columns), strict=True):
            if episode := state.running.get(agent):
                episode.decisions += 1
                episode.reward += reward
                episode.shared_reward += shared_reward
                if abs(reward + shared_reward) > episode.earlier_peak:
                    episode.earlier_peak = abs(reward + shared_reward)
            else:
                episode = state.running[agent] = AgentEpisode(state.begun, lesson, tick, None)
                state.begun += 1
                begun.append(episode)
            if group and not episode.group:  # An agent may be registered after its first decision.
                _join_group(state, episode, group)
        return begun

    def add_endings(self, player: int, entries: AgentSteps, tick: int) -> list[AgentEpisode]:
        """Finish episodes and return them. An episode without any decision is ignored."""
        running = self._players[player].running
        ended = []
        columns = entries.agent, entries.kind, entries.reward, entries.group_reward
        for agent, kind, reward, shared_reward in zip(*(c.tolist() for c in columns), strict=True):
            if (episode := running.pop(agent, None)) is None:
                continue
            episode.reward += reward
            episode.shared_reward += shared_reward
            episode.last_reward = reward + shared_reward
            episode.is_terminated = kind == RowKind.TERMINATED
            episode.is_last = True
            if group := episode.group:
                group.running_members -= 1
                group.first_members -= episode.first_tick <= group.first_tick
                group.ended_members += 1
                group.reward_sum += episode.reward
                episode.is_last = not group.running_members
            self._longest_ticks = max(self._longest_ticks, tick - episode.first_tick)
            ended.append(episode)
        return ended

    def take_overdue(self) -> Iterator[tuple[int, AgentEpisode]]:
        """Yield each episode that may never end, once, with its player. It goes on running."""
        if self._ticks_since_check < _OVERDUE_CHECK_TICKS:
            return
        self._ticks_since_check = 0
        limit = max(_OVERDUE_TICKS, _OVERDUE_FACTOR * self._longest_ticks)
        ages = [
            (state.tick - episode.first_tick, player, episode)
            for player, state in self._players.items()
            for episode in state.running.values()
        ]
        late = sum(age > limit and not episode.is_overdue for age, _, episode in ages)
        if late > max(_MAX_STUCK_SHARE * len(ages), min(1, len(ages) - 1)):
            limit = max(limit, _LONG_EPISODE_FACTOR * _OVERDUE_TICKS)
        for age, player, episode in ages:
            if age > limit and not episode.is_overdue:
                episode.is_overdue = True
                yield player, episode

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
        self._players[player] = _PlayerEpisodes(begun=state.begun, cut=state.begun)
        return list(state.running)

    def disown_running(self) -> None:
        """Keep the running episodes out of scores, since a new learner has not seen them begin."""
        for state in self._players.values():
            state.cut = state.begun


def _join_group(state: _PlayerEpisodes, episode: AgentEpisode, group_id: int) -> None:
    group = state.groups.get(group_id)
    if group is None or not group.first_members:
        if len(state.groups) > 2 * len(state.running):  # A scene may make new groups for ever.
            state.groups = {n: each for n, each in state.groups.items() if each.first_members}
        group = state.groups[group_id] = GroupEpisode(episode.first_tick)
    group.running_members += 1
    group.first_members += episode.first_tick <= group.first_tick
    episode.group = group
