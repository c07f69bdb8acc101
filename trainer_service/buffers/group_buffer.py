"""MA-POCA's rollout buffer, which also records the members of the agent's group at each row."""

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


class _RowInfo(NamedTuple):
    row: int
    player: int
    tick: int
    kind: int
    agent: int
    group: int
    reward: float


class _RowGroup(NamedTuple):
    """A row's group: one row of `Groups`."""

    members: tuple[int, ...] = ()
    teammate_reward: float = 0.0
    is_over: bool = False


@dataclass(eq=False, slots=True)
class _Group:
    key: tuple[int, int]
    latest_rows: dict[int, int] = field(default_factory=dict)  # each member's row, by agent id
    total_reward: float = 0.0  # the sum of the members' own rewards so far


class _Membership(NamedTuple):
    group: _Group
    total_reward: float  # the group's, as of the agent's latest row

    def teammate_reward(self, entry: _RowInfo) -> float:
        """Return the other members' reward between the agent's latest row and its next, `entry`."""
        return self.group.total_reward - self.total_reward - entry.reward


class _GroupTracker:
    """The groups of one player. Members decide at different ticks, and join or leave at any."""

    def __init__(self) -> None:
        self.groups: dict[tuple[int, int], _Group] = {}
        self._memberships: dict[int, _Membership] = {}  # by agent

    def process_tick(self, entries: Sequence[_RowInfo]) -> dict[int, _RowGroup]:
        """Update the groups with one tick's rows, and return each row's group by row index."""
        decisions = [entry for entry in entries if entry.kind == RowKind.DECISION]
        ended: defaultdict[_Group, list[tuple[_RowInfo, _Membership]]] = defaultdict(list)
        changed_groups = set()
        for entry in entries:
            if entry.kind != RowKind.DECISION and entry.agent in self._memberships:
                membership = self._memberships.pop(entry.agent)
                del membership.group.latest_rows[entry.agent]
                changed_groups.add(membership.group)
                if entry.kind in (RowKind.TERMINATED, RowKind.TRUNCATED):
                    membership.group.total_reward += entry.reward
                    ended[membership.group].append((entry, membership))
        # Computed before the decisions, because a group that has ended may restart in this tick.
        continuing = {group for group in ended if group.latest_rows}

        for entry in decisions:
            if entry.agent in self._memberships:  # A first row's reward does not count.
                membership = self._memberships[entry.agent]
                membership.group.total_reward += entry.reward
                del membership.group.latest_rows[entry.agent]
                changed_groups.add(membership.group)
            self._group_of(entry).latest_rows[entry.agent] = entry.row
        row_groups = {}
        for entry in decisions:
            group = self._group_of(entry)
            previous = self._memberships.get(entry.agent)
            reward = previous.teammate_reward(entry) if previous else 0.0
            row_groups[entry.row] = _RowGroup(tuple(group.latest_rows.values()), reward)
            self._memberships[entry.agent] = _Membership(group, group.total_reward)

        for group, leavers in ended.items():
            members = tuple(group.latest_rows.values())
            is_over = False
            if not (members and group in continuing):
                members = tuple(entry.row for entry, _ in leavers)
                is_over = all(entry.kind == RowKind.TERMINATED for entry, _ in leavers)
            for entry, membership in leavers:
                reward = membership.teammate_reward(entry)
                row_groups[entry.row] = _RowGroup(members, reward, is_over)
        for group in changed_groups:
            if not group.latest_rows:
                del self.groups[group.key]
        return row_groups

    def _group_of(self, entry: _RowInfo) -> _Group:
        # An agent without a group forms one of its own.
        key = (entry.group, 0) if entry.group else (0, entry.agent)
        if key not in self.groups:
            self.groups[key] = _Group(key)
        return self.groups[key]


class GroupBuffer(RolloutBuffer):
    """Keeps a row after training on it, while a waiting row still lists it as a group member."""

    @override
    def __init__(self, buffer_size: int, time_horizon: int, sequence_length: int = 1) -> None:
        super().__init__(buffer_size, time_horizon, sequence_length)
        # By stream and player.
        self._trackers: defaultdict[tuple[int, int], _GroupTracker] = defaultdict(_GroupTracker)
        self._row_groups: list[_RowGroup] = []  # for each row of the table
        self._max_group_size = 1  # Never shrinks, so that few step shapes need capturing.

    @override
    def add(self, stream: int, fragment: Fragment) -> Counter[str]:
        order = np.lexsort((fragment.tick, fragment.player))
        columns = (getattr(fragment, name)[order].tolist() for name in _RowInfo._fields[1:])
        entries = map(_RowInfo, (order + len(self._row_groups)).tolist(), *columns)
        self._row_groups += [_RowGroup()] * len(fragment)
        # A cut shares its tick with the decisions before it, or with those after it.
        for (player, *_), tick in groupby(
            entries, lambda entry: (entry.player, entry.tick, entry.kind == RowKind.CUT)
        ):
            for row, row_group in self._trackers[stream, player].process_tick(list(tick)).items():
                self._row_groups[row] = row_group
        return super().add(stream, fragment)

    @override
    def end_stream(self, stream: int) -> int:
        for key in [key for key in self._trackers if key[0] == stream]:
            del self._trackers[key]
        return super().end_stream(stream)

    @override
    def pop_trajectories(self) -> Trajectories:
        member_rows, teammate_rewards, are_over = zip(*self._row_groups, strict=True)
        sizes = np.array([len(members) for members in member_rows])
        self._max_group_size = max(self._max_group_size, int(sizes.max()))
        members = np.full((len(sizes), self._max_group_size), -1, np.int64)
        cells = np.repeat(np.arange(len(sizes)), sizes), positions_in_segments(sizes)
        members[cells] = np.fromiter(chain.from_iterable(member_rows), np.int64)
        groups = Groups(members, np.array(teammate_rewards, np.float32), np.array(are_over))
        return replace(super().pop_trajectories(), groups=groups)

    @override
    def _extra_rows_to_keep(self, kept: Ints) -> Ints:
        row_groups = [self._row_groups[row] for row in kept.tolist()]
        member_rows = [row for each in row_groups for row in each.members]
        extra_rows = np.setdiff1d(member_rows, kept).astype(int)
        new_index = {old: new for new, old in enumerate(chain(kept.tolist(), extra_rows.tolist()))}
        self._row_groups = [
            each._replace(members=tuple(new_index[row] for row in each.members))
            for each in row_groups
        ]
        self._row_groups += [_RowGroup()] * len(extra_rows)
        for tracker in self._trackers.values():
            for group in tracker.groups.values():
                group.latest_rows = {
                    agent: new_index[row] for agent, row in group.latest_rows.items()
                }
        return extra_rows
