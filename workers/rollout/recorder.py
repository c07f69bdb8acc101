"""One behaviour's rows, on their way into a fragment."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from trainer_service.core.arrays import Array
from trainer_service.core.fragment import Fragment, RowKind
from trainer_service.core.protocol import Delivery, Game
from trainer_service.core.simulation import Entries
from trainer_service.core.specs import BehaviorSpec
from workers.envs.player import Player
from workers.rollout.episodes import EpisodeTracker, Verdict

_Columns = Mapping[str, Array | int]
"""Part of a fragment. A number stands for a whole column, and a missing column is zeros."""


class Recorder:
    """Keeps references to each tick's arrays, and copies them once, when they are sent.

    Attributes:
        decisions: How many are waiting to be sent, valid or not.
        opponent_decisions: Further ones, by player, of which nothing else is kept.
        games: Those that have ended, under self-play.
    """

    def __init__(self, spec: BehaviorSpec, memory_size: int) -> None:
        """Start empty.

        Args:
            spec: The behaviour.
            memory_size: M.
        """
        self._spec, self._memory_size = spec, memory_size
        self._row_bytes = sum(
            math.prod(column.shape) * np.dtype(column.dtype).itemsize
            for column in Fragment.layout(spec, memory_size).values()
        )
        self._tally = EpisodeTracker()
        self._pieces: list[tuple[slice, _Columns]] = []
        self.opponent_decisions, self.games = Counter[int](), list[Game]()
        self._rows = self.decisions = self._invalid_decisions = 0

    @property
    def nbytes(self) -> int:
        """How large a fragment it would make."""
        return self._rows * self._row_bytes

    def add_endings(self, player: Player, team: int, entries: Entries) -> list[Verdict]:
        """Record the ends of episodes, and return those that could be games.

        Args:
            player: Whose tick they are in.
            team: The agents'.
            entries: Their last observations and rewards.
        """
        self._add_entries(player, team, entries, {})
        return self._tally.add_endings(player.number, entries)

    def add_decisions(self, player: Player, team: int, entries: Entries, chosen: _Columns) -> None:
        """Record decisions.

        Args:
            player: Whose tick they are in.
            team: The agents'.
            entries: What they observed.
            chosen: The columns that the policy fills.
        """
        self._tally.add_decisions(player.number, entries, player.lesson, player.ticks)
        self._add_entries(player, team, entries, chosen)
        self.decisions += len(entries)
        self._invalid_decisions += int(np.count_nonzero(entries.kind))  # RowKind.DECISION is 0.

    def cut(self, player: Player) -> None:
        """Mark the end of every open trajectory of a player, which Unity does not do.

        Args:
            player: One that was reset or has started afresh.
        """
        if agents := self._tally.abandon(player.number):
            origin = {"player": player.number, "tick": player.ticks}
            self._add(len(agents), {"agent": np.array(agents), "kind": RowKind.CUT, **origin})

    def drain(self, *, with_rows: bool) -> Delivery | None:
        """Hand over all that has been recorded, if anything.

        Args:
            with_rows: False for a behaviour that is not training, which sends only statistics.
        """
        if not (self._pieces or self.opponent_decisions):
            return None
        delivery = Delivery(
            self._spec.name,
            self.decisions - self._invalid_decisions,
            self._fragment() if with_rows and self._pieces else None,
            self._tally.drain(),
            self._invalid_decisions,
            self.opponent_decisions,
            tuple(self.games),
        )
        self._pieces, self.opponent_decisions, self.games = [], Counter(), []
        self._rows = self.decisions = self._invalid_decisions = 0
        return delivery

    def _add_entries(self, player: Player, team: int, entries: Entries, chosen: _Columns) -> None:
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
            **chosen,
        }
        self._add(len(entries), columns)

    def _add(self, rows: int, columns: _Columns) -> None:
        self._pieces.append((slice(self._rows, self._rows + rows), columns))
        self._rows += rows

    def _fragment(self) -> Fragment:
        table = Fragment.zeros(self._rows, self._spec, self._memory_size).columns()
        for rows, columns in self._pieces:
            for name, values in columns.items():
                table[name][rows] = values
        return Fragment.from_columns(table)
