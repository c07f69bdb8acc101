"""A use-once buffer that also knows who was in each agent's group at each of its rows."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
from typing_extensions import override

from trainer_service.buffers.rollout_buffer import RolloutBuffer
from trainer_service.core.arrays import Ints, positions_in_segments
from trainer_service.core.fragment import Fragment, RowKind
from trainer_service.core.trajectories import Groups, Trajectories


class _Entry(NamedTuple):
    row: int
    player: int
    tick: int
    kind: int
    agent: int
    group: int
    reward: float


class _Company(NamedTuple):
    """One row of `Groups`."""

    members: tuple[int, ...] = ()
    mates_reward: float = 0.0
    is_over: bool = False


@dataclass(eq=False, slots=True)
class _Group:
    key: tuple[int, int]
    newest: dict[int, int] = field(default_factory=dict)  # each member's row, by its id
    earned: float = 0.0  # all of its members' own rewards so far


class _Seat(NamedTuple):
    group: _Group
    earned: float  # by the group, as of the agent's newest row


class _Roll:
    """The groups of one player. Members decide at different ticks, and come and go at any."""

    def __init__(self) -> None:
        self.groups: dict[tuple[int, int], _Group] = {}
        self._seats: dict[int, _Seat] = {}  # by agent

    def follow(self, entries: Sequence[_Entry]) -> dict[int, _Company]:
        """Take one tick's entries, and describe them by row."""
        decisions = [entry for entry in entries if entry.kind == RowKind.DECISION]
        ended: defaultdict[_Group, list[tuple[_Entry, _Seat]]] = defaultdict(list)
        touched = set()
        for entry in entries:
            if entry.kind != RowKind.DECISION and (seat := self._seats.pop(entry.agent, None)):
                del seat.group.newest[entry.agent]
                touched.add(seat.group)
                if entry.kind in (RowKind.TERMINATED, RowKind.TRUNCATED):
                    seat.group.earned += entry.reward
                    ended[seat.group].append((entry, seat))
        # Now, because the next episode of a group that has ended may begin in this very tick.
        going_on = {group for group in ended if group.newest}

        for entry in decisions:
            if seat := self._seats.get(entry.agent):  # A first reward belongs to no action.
                seat.group.earned += entry.reward
                del seat.group.newest[entry.agent]
                touched.add(seat.group)
            self._group_of(entry).newest[entry.agent] = entry.row
        companies = {}
        for entry in decisions:
            group, seat = self._group_of(entry), self._seats.get(entry.agent)
            companies[entry.row] = _Company(
                tuple(group.newest.values()), _mates_reward(entry, seat)
            )
            self._seats[entry.agent] = _Seat(group, group.earned)

        for group, leavers in ended.items():
            members, is_over = tuple(group.newest.values()), False
            if not (members and group in going_on):
                members = tuple(entry.row for entry, _ in leavers)
                is_over = all(entry.kind == RowKind.TERMINATED for entry, _ in leavers)
            for entry, seat in leavers:
                companies[entry.row] = _Company(members, _mates_reward(entry, seat), is_over)
        for group in touched:
            if not group.newest:
                del self.groups[group.key]
        return companies

    def _group_of(self, entry: _Entry) -> _Group:
        key = (entry.group, 0) if entry.group else (0, entry.agent)
        return self.groups.get(key) or self.groups.setdefault(key, _Group(key))


def _mates_reward(entry: _Entry, seat: _Seat | None) -> float:
    return seat.group.earned - seat.earned - entry.reward if seat else 0.0


class GroupBuffer(RolloutBuffer):
    """Keeps a row that has been trained on for as long as a waiting row has it as a member."""

    @override
    def __init__(self, buffer_size: int, time_horizon: int, sequence_length: int = 1) -> None:
        super().__init__(buffer_size, time_horizon, sequence_length)
        self._rolls = defaultdict[int, defaultdict[int, _Roll]](lambda: defaultdict(_Roll))
        self._companies: list[_Company] = []  # for each row of the table
        self._widest = 1  # It never shrinks, so that few shapes of step are captured.

    @override
    def add(self, stream: int, fragment: Fragment) -> Counter[str]:
        order = np.lexsort((fragment.tick, fragment.player))
        columns = (getattr(fragment, name)[order].tolist() for name in _Entry._fields[1:])
        entries = map(_Entry, (order + len(self._companies)).tolist(), *columns)
        self._companies += [_Company()] * len(fragment)
        # A cut shares its tick with the decisions before it, or with those after it.
        for (player, *_), tick in groupby(
            entries, lambda entry: (entry.player, entry.tick, entry.kind == RowKind.CUT)
        ):
            for row, company in self._rolls[stream][player].follow(list(tick)).items():
                self._companies[row] = company
        return super().add(stream, fragment)

    @override
    def end_stream(self, stream: int) -> int:
        self._rolls.pop(stream, None)
        return super().end_stream(stream)

    @override
    def pop_trajectories(self) -> Trajectories:
        listed, mates_rewards, are_over = zip(*self._companies, strict=True)
        sizes = np.array([len(members) for members in listed])
        self._widest = max(self._widest, int(sizes.max()))
        members = np.full((len(sizes), self._widest), -1, np.int64)
        cells = np.repeat(np.arange(len(sizes)), sizes), positions_in_segments(sizes)
        members[cells] = np.fromiter(chain.from_iterable(listed), np.int64)
        groups = Groups(members, np.array(mates_rewards, np.float32), np.array(are_over))
        return replace(super().pop_trajectories(), groups=groups)

    @override
    def _also_keep(self, kept: Ints) -> Ints:
        companies = [self._companies[row] for row in kept.tolist()]
        others = np.setdiff1d([row for each in companies for row in each.members], kept).astype(int)
        moved = {old: new for new, old in enumerate(chain(kept.tolist(), others.tolist()))}
        self._companies = [
            *(c._replace(members=tuple(moved[row] for row in c.members)) for c in companies),
            *[_Company()] * len(others),
        ]
        for roll in chain.from_iterable(by_player.values() for by_player in self._rolls.values()):
            for group in roll.groups.values():
                group.newest = {agent: moved[row] for agent, row in group.newest.items()}
        return others
