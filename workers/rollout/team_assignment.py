"""A worker's side of self-play: which policy plays each team, and each game's opponents."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping

from trainer_service.core.protocol import Brain, Lineup, Opponents, Share
from workers.envs.player import Player

_MAX_SWAP_HISTORY = 1024  # A longer game is rated by its last swaps only.


class TeamAssignment:
    """Shared by a worker's behaviours, since one behaviour may be the opponent of another.

    Every team learns until the first lineup arrives.
    """

    def __init__(self) -> None:
        self._learning_team: int | None = None
        self._opponents: Mapping[str, Opponents] = {}
        # By player and behaviour: (first tick, snapshot) for each change of opponent.
        self._swaps: defaultdict[int, dict[str, deque[tuple[int, int]]]] = defaultdict(dict)

    def update(self, lineup: Lineup) -> bool:
        """Adopt a lineup, without its weights, and return whether the learning team changed."""
        has_changed = self._learning_team not in (None, lineup.learning_team)
        self._learning_team = lineup.learning_team
        self._opponents = {
            name: opponents._replace(weights={}) for name, opponents in lineup.opponents.items()
        }
        if has_changed:
            self._swaps.clear()
        return has_changed

    def reset_stream(self) -> None:
        """Forget the snapshots of a stream that has ended. A new stream may renumber them."""
        self._opponents = {}
        self._swaps.clear()

    def is_self_play(self, behavior: str) -> bool:
        return behavior in self._opponents

    def is_opponent(self, brain: Brain) -> bool:
        """Return whether a brain is a self-play opponent, and so is not trained."""
        return brain.behavior in self._opponents and brain.team != self._learning_team

    def opponent_snapshot(self, player: Player, behavior: str) -> int:
        """Return the snapshot that acts for an opponent in this tick, and record its use."""
        snapshot = self._opponents[behavior].by_player[player.number]
        swaps = self._swaps[player.number].setdefault(behavior, deque(maxlen=_MAX_SWAP_HISTORY))
        previous_snapshot = swaps[-1][1] if swaps else None
        if snapshot != previous_snapshot:
            swaps.append((player.ticks, snapshot))
        return snapshot

    def opponent_shares(self, player: Player, first_tick: int) -> tuple[Share, ...]:
        """Return for how long each snapshot played in a game that has ended in this tick."""
        ticks: Counter[tuple[str, int]] = Counter()  # by behaviour and snapshot
        for name, swaps in self._swaps[player.number].items():
            end = player.ticks
            for start, snapshot in reversed(swaps):
                ticks[name, snapshot] += end - max(start, first_tick)
                if start <= first_tick:
                    break
                end = start
        return tuple(Share(*key, count) for key, count in ticks.items() if count)
