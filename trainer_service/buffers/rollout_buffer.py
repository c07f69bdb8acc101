"""The rollout buffer: collects workers' fragments until an update is due.

A fragment is a table of rows, each one agent's decision or the end of its episode. A step is a
decision row together with the same agent's next row, the outcome, which holds the reward and the
next observation. A step is ready once its trajectory may be used in an update.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import count

import numpy as np

from trainer_service.core.arrays import Ints, positions_in_segments
from trainer_service.core.fragment import Fragment, FragmentBuilder, RowKind
from trainer_service.core.trajectories import Trajectories

INVALID_VALUE = "invalid_value"
# The kinds of row that leave a decision without an outcome, and the ledger's reason for each.
_DISCARD_REASONS = {RowKind.CUT: "reset_or_crash", RowKind.INVALID: INVALID_VALUE}
# An unfinished trajectory waits until it is this long, as short ones rely on the critic.
_MIN_TRAJECTORY_STEPS = 64
# But waiting steps grow stale. Once they would fill this many buffers, an update takes them all.
_MAX_WAITING_BUFFERS = 2
_WINDOWS_PER_BUFFER = 8
_NO_EPISODE = -1


@dataclass(slots=True)
class _Episode:
    """The part of one agent's episode that is still in the buffer."""

    id: int
    rows: int = 0
    ready_steps: int = 0
    is_open: bool = True


class RolloutBuffer:
    """Joins each agent's rows across fragments, and returns every step exactly once.

    Rows are stored as they arrived, each labelled with its episode. `add` only copies them and
    updates counts, so its Python runs once for each episode and not for each row.

    Attributes:
        size: How many steps must be ready for an update. It may be changed.
        buffered: The number of decisions held, ready or not.
    """

    def __init__(
        self, buffer_size: int, time_horizon: int, sequence_length: int = 1, window_steps: int = 0
    ) -> None:
        """Set the buffer's limits.

        Args:
            buffer_size: How many steps must be ready for an update, which takes all ready steps.
            time_horizon: The maximum steps in one trajectory.
            sequence_length: An unfinished trajectory also waits until it fills a sequence.
            window_steps: The unacknowledged steps that all workers together may have. 0 means an
                eighth of the buffer.
        """
        self.size = buffer_size
        self._time_horizon = time_horizon
        self._window_steps = window_steps
        self._min_trajectory_steps = max(_MIN_TRAJECTORY_STEPS, sequence_length)
        self._table = FragmentBuilder()
        self._row_episodes: list[Ints] = []  # [R] for each fragment: its rows' episode ids
        self._episodes: dict[int, _Episode] = {}  # by id, in rising order
        self._open: defaultdict[int, dict[int, _Episode]] = defaultdict(dict)  # by stream, agent
        self._episode_ids = count()
        self._ready_steps = 0
        self._open_count = 0
        self.buffered = 0

    @property
    def window_steps(self) -> int:
        return self._window_steps or max(1, self.size // _WINDOWS_PER_BUFFER)

    @property
    def is_due(self) -> bool:
        """Whether an update should run."""
        return self._ready_steps >= self.size or self._has_backlog

    def add(self, stream: int, fragment: Fragment) -> Counter[str]:
        """Add a stream's next fragment, and count the decisions that it discards, by reason."""
        open_episodes = self._open[stream]
        self._open_count -= len(open_episodes)
        row_episodes = np.full(len(fragment), _NO_EPISODE)
        discarded: Counter[str] = Counter()
        for agent, rows in _split_by_episode(fragment):
            kind = fragment.kind[rows[-1]]
            if agent not in open_episodes:
                if kind != RowKind.DECISION and len(rows) == 1:
                    continue  # Unity also ends episodes in which no decision was made.
                episode = _Episode(next(self._episode_ids))
                open_episodes[agent] = episode
                self._episodes[episode.id] = episode
            episode = open_episodes[agent]
            if kind in _DISCARD_REASONS:
                rows = rows[:-1]
                discarded[_DISCARD_REASONS[kind]] += 1
            row_episodes[rows] = episode.id
            episode.rows += len(rows)
            if kind != RowKind.DECISION:
                episode.is_open = False
                del open_episodes[agent]
            self._count_ready_steps(episode)
        self._open_count += len(open_episodes)
        self._table.append(fragment)
        self._row_episodes.append(row_episodes)
        self.buffered += fragment.decisions - discarded.total()
        return discarded

    def end_stream(self, stream: int) -> int:
        """Close a stream's trajectories, and count the decisions left without an outcome."""
        episodes = self._open.pop(stream, {}).values()
        for episode in episodes:
            episode.is_open = False
            self._count_ready_steps(episode)
        self._open_count -= len(episodes)
        self.buffered -= len(episodes)
        return len(episodes)

    def pop_trajectories(self) -> Trajectories:
        """Remove and return all ready steps, cut into trajectories of at most `time_horizon`."""
        if self._has_backlog:
            for episode in self._episodes.values():
                self._count_ready_steps(episode, may_wait=False)
        table = self._table.build()
        row_episodes = np.concatenate(self._row_episodes)
        episodes = list(self._episodes.values())
        lengths = np.array([episode.rows for episode in episodes])

        # From here on, arrays run over the labelled rows, sorted by episode and then by time.
        unlabelled = np.count_nonzero(row_episodes == _NO_EPISODE)
        order = np.argsort(row_episodes, kind="stable")[unlabelled:]
        position = positions_in_segments(lengths)
        ready_steps = np.repeat([episode.ready_steps for episode in episodes], lengths)
        is_open = np.repeat([episode.is_open for episode in episodes], lengths)
        steps = np.flatnonzero(position < ready_steps)
        step_number = position[steps] + 1

        # The row that bootstraps an open trajectory stays behind as the first of the next.
        kept = order[is_open & (position >= ready_steps)]
        extra_rows = self._extra_rows_to_keep(kept)
        self._table = FragmentBuilder(capacity=2 * len(table))
        self._table.append(table.select(np.concatenate([kept, extra_rows])))
        self._row_episodes = [row_episodes[kept], np.full(len(extra_rows), _NO_EPISODE)]
        self._episodes = {episode.id: episode for episode in episodes if episode.is_open}
        for episode in self._episodes.values():
            episode.rows -= episode.ready_steps
            episode.ready_steps = 0
        self._ready_steps = 0
        self.buffered -= len(steps)

        return Trajectories(
            table,
            decision=order[steps],
            outcome=order[steps + 1],
            is_last=(step_number == ready_steps[steps]) | (step_number % self._time_horizon == 0),
            episode=row_episodes[order[steps]],
            open_episodes=frozenset(self._episodes),
        )

    @property
    def _has_backlog(self) -> bool:
        # Each open episode's newest decision has no outcome yet.
        waiting = self.buffered - self._open_count - self._ready_steps
        return waiting >= _MAX_WAITING_BUFFERS * max(self.size, self._min_trajectory_steps)

    def _extra_rows_to_keep(self, kept: Ints) -> Ints:
        """Return more rows for the next table, to follow the open episodes' rows in `kept`."""
        return kept[:0]

    def _count_ready_steps(self, episode: _Episode, *, may_wait: bool = True) -> None:
        ready = episode.rows - 1  # The newest row is an outcome, or has no outcome yet.
        unfinished = ready % self._time_horizon
        if may_wait and episode.is_open and unfinished < self._min_trajectory_steps:
            ready -= unfinished
        self._ready_steps += ready - episode.ready_steps
        episode.ready_steps = ready


def _split_by_episode(fragment: Fragment) -> list[tuple[int, Ints]]:
    """List (agent key, row indices) for each episode. The key joins the player and the agent id."""
    if len(fragment) == 0:
        return []
    agents = fragment.player.astype(np.int64) << 32 | fragment.agent.astype(np.uint32)
    order = np.argsort(agents, kind="stable")
    agents = agents[order]
    ends_episode = fragment.kind[order] != RowKind.DECISION
    starts = np.flatnonzero((agents[1:] != agents[:-1]) | ends_episode[:-1]) + 1
    return list(zip(agents[np.r_[0, starts]].tolist(), np.split(order, starts), strict=True))
