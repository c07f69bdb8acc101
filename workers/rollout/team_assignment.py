"""A worker's side of self-play: who plays each team, and who has played whom."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping

from trainer_service.core.protocol import Brain, Game, Lineup, Opponents, Share
from workers.envs.player import Player
from workers.rollout.episodes import Verdict

_REMEMBERED_SWAPS = 1024  # A longer game is rated by these alone.


class TeamAssignment:
    """Is shared by a worker's behaviours, since one may be the opponent of another."""

    def __init__(self) -> None:
        """Start with every team learning."""
        self._learning_team: int | None = None
        self._opponents: Mapping[str, Opponents] = {}
        # By player and behaviour: from which tick on each snapshot has played.
        self._stints = defaultdict[int, dict[str, deque[tuple[int, int]]]](dict)

    def follow(self, lineup: Lineup) -> bool:
        """Take the learner's newest, and say whether the teams have changed roles.

        Args:
            lineup: Its weights are for the behaviours to load.
        """
        has_changed = self._learning_team not in (None, lineup.learning_team)
        self._learning_team = lineup.learning_team
        self._opponents = {name: own._replace(weights={}) for name, own in lineup.opponents.items()}
        if has_changed:
            self._stints.clear()
        return has_changed

    def start_over(self) -> None:
        """Forget the snapshots of a stream that has ended. The next may number them otherwise."""
        self._opponents = {}
        self._stints.clear()

    def is_opponent(self, brain: Brain) -> bool:
        """Say whether a team only plays, and does not learn.

        Args:
            brain: Any.
        """
        return brain.behavior in self._opponents and brain.team != self._learning_team

    def cast(self, player: Player, behavior: str) -> int:
        """Return the number of the snapshot that is to decide now, and note that it does.

        Args:
            player: One whose tick is being answered.
            behavior: Of an opponent in it.
        """
        snapshot = self._opponents[behavior].by_player[player.number]
        stints = self._stints[player.number].setdefault(behavior, deque(maxlen=_REMEMBERED_SWAPS))
        if not stints or stints[-1][1] != snapshot:
            stints.append((player.ticks, snapshot))
        return snapshot

    def game(self, player: Player, behavior: str, verdict: Verdict) -> Game | None:
        """Describe an episode as a game, if its behaviour is under self-play.

        Args:
            player: The one in whose present tick it has ended.
            behavior: Of the learning agent.
            verdict: How it ended.
        """
        if behavior not in self._opponents:
            return None
        ticks = Counter[tuple[str, int]]()
        for name, stints in self._stints[player.number].items():
            end = player.ticks
            for start, snapshot in reversed(stints):
                ticks[name, snapshot] += end - max(start, verdict.first_tick)
                if (end := start) <= verdict.first_tick:
                    break
        result = 0.5 if verdict.last_reward == 0 else float(verdict.last_reward > 0)
        return Game(result, tuple(Share(*who, count) for who, count in ticks.items() if count))
