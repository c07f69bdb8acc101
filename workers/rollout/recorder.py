"""Collecting one behaviour's experience into fragments."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from trainer_service.core.arrays import Array
from trainer_service.core.fragment import Fragment, RowKind
from trainer_service.core.protocol import Delivery, Episode, Game
from trainer_service.core.simulation import AgentSteps
from trainer_service.core.specs import BehaviorSpec
from workers.envs.player import Player
from workers.rollout.episodes import AgentEpisode, EpisodeTracker

_Columns = Mapping[str, Array | int]
"""Part of a fragment. A number stands for a whole column, and a missing column is zeros."""


class FragmentRecorder:
    """Keeps references to each tick's arrays, and copies them once, when they are sent.

    Attributes:
        tracker: Follows the recorded agents' episodes.
        decisions: The number of unsent decisions, valid or not.
        opponent_decisions: Opponents' decisions by player, which are counted but not recorded.
        games: The self-play games that have ended since the last `drain`.
    """

    def __init__(self, spec: BehaviorSpec, memory_size: int) -> None:
        self._spec = spec
        self._memory_size = memory_size
        self._row_bytes = sum(
            math.prod(column.shape) * np.dtype(column.dtype).itemsize
            for column in Fragment.layout(spec, memory_size).values()
        )
        self.tracker = EpisodeTracker()
        self._begin_fragment()

    @property
    def nbytes(self) -> int:
        """The size of the fragment that `drain` would return."""
        return self._rows * self._row_bytes

    def add_endings(self, player: Player, team: int, entries: AgentSteps) -> list[AgentEpisode]:
        """Record the last rows of episodes, and return those episodes."""
        self._add_entries(player, team, entries, {})
        ended = self.tracker.add_endings(player.number, entries, player.ticks)
        for episode in ended:
            # A group's first member waits for the group's return, and so holds its cohort back.
            first = episode.group.first_member if episode.group else episode
            if episode is not first:
                self._episodes.append(_report(player.number, episode))
            if episode.is_last:
                self._episodes.append(_report(player.number, first, episode.group_reward))
        return ended

    def add_decisions(
        self, player: Player, team: int, entries: AgentSteps, outputs: _Columns
    ) -> None:
        """Record decisions. `outputs` holds the columns that the policy fills."""
        self.tracker.add_decisions(player.number, entries, player.lesson, player.ticks)
        self._add_entries(player, team, entries, outputs)
        self.decisions += len(entries)
        self._invalid_decisions += int(np.count_nonzero(entries.kind))  # RowKind.DECISION is 0.

    def cut(self, player: Player) -> None:
        """End the open trajectories of a reset or restarted player, since Unity sends no ending."""
        if agents := self.tracker.abandon(player.number):
            self._players.add(player.number)
            columns: _Columns = {
                "agent": np.array(agents),
                "kind": RowKind.CUT,
                "player": player.number,
                "tick": player.ticks,
            }
            self._add(len(agents), columns)

    def drain(self, *, with_rows: bool) -> Delivery | None:
        """Return everything recorded since the last call, or None if there is nothing.

        Args:
            with_rows: False for a behaviour that is not training, which sends only statistics.
        """
        if not (self._chunks or self.opponent_decisions or self.games):
            return None
        for player, episode in self.tracker.take_overdue():
            self._report_overdue(player, episode)
        delivery = Delivery(
            self._spec.name,
            self.decisions - self._invalid_decisions,
            self._fragment() if with_rows and self._chunks else None,
            tuple(self._episodes),
            self._invalid_decisions,
            self.opponent_decisions,
            tuple(self.games),
            {player: self.tracker.counts(player) for player in sorted(self._players)},
        )
        self._begin_fragment()
        return delivery

    def _begin_fragment(self) -> None:
        self.decisions = 0
        self.opponent_decisions: Counter[int] = Counter()
        self.games: list[Game] = []
        self._episodes: list[Episode] = []
        self._players: set[int] = set()  # that have rows in the chunks
        self._chunks: list[tuple[slice, _Columns]] = []
        self._rows = 0
        self._invalid_decisions = 0

    def _report_overdue(self, player: int, episode: AgentEpisode) -> None:
        self._players.add(player)
        group_reward = None
        if episode.group and not episode.group.first_member.is_overdue:
            first = episode.group.first_member
            # A first member that has ended is still waiting for the group's return.
            if first not in self.tracker.running(player).values():
                self._episodes.append(_report(player, first, episode.group.reward))
                first.is_overdue = True
        elif episode.group and episode is episode.group.first_member:
            group_reward = episode.group.reward
        unfinished = _report(player, episode, group_reward)
        self._episodes.append(unfinished._replace(is_unfinished=True, number=episode.number))

    def _add_entries(
        self, player: Player, team: int, entries: AgentSteps, outputs: _Columns
    ) -> None:
        columns: _Columns = {
            **{f"obs_{i}": readings for i, readings in enumerate(entries.observations)},
            "action_mask": entries.action_mask,
            "reward": entries.reward,
            "group_reward": entries.group_reward,
            "kind": entries.kind,
            "agent": entries.agent,
            "group": entries.group,
            "team": team,
            "player": player.number,
            "tick": player.ticks,
            **outputs,
        }
        self._players.add(player.number)
        self._add(len(entries), columns)

    def _add(self, rows: int, columns: _Columns) -> None:
        self._chunks.append((slice(self._rows, self._rows + rows), columns))
        self._rows += rows

    def _fragment(self) -> Fragment:
        arrays = Fragment.zeros(self._rows, self._spec, self._memory_size).columns()
        for rows, columns in self._chunks:
            for name, values in columns.items():
                arrays[name][rows] = values
        return Fragment.from_columns(arrays)


def _report(player: int, episode: AgentEpisode, group_reward: float | None = None) -> Episode:
    # An overdue episode has been counted already, and so is reported without its number.
    number = None if episode.is_overdue else episode.number
    return Episode(
        episode.reward, episode.decisions, episode.lesson, group_reward, False, player, number
    )
