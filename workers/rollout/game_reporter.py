"""Turning the episodes that end under self-play into games for the learner's ratings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from trainer_service.core.protocol import Brain, Game
from trainer_service.core.scoring.games import GameJudge, Outcome
from workers.envs.player import Player
from workers.rollout.behavior import BehaviorRunner
from workers.rollout.episodes import AgentEpisode
from workers.rollout.team_assignment import TeamAssignment


class GameReporter:
    """Shared by a worker's behaviours, since one behaviour may be the opponent of another."""

    def __init__(
        self,
        behaviors: Mapping[str, BehaviorRunner],
        brains: Sequence[Brain],
        teams: TeamAssignment,
    ) -> None:
        """The worker's loop adds to `behaviors` and `brains` as they appear."""
        self._brains = brains
        self._behaviors = behaviors
        self._teams = teams
        self._judges: defaultdict[Player, GameJudge] = defaultdict(GameJudge)
        # The learning behaviour of each outcome that awaits its result.
        self._learners: defaultdict[Player, dict[Outcome, str]] = defaultdict(dict)

    def add_endings(self, player: Player, ended: Mapping[Brain, Sequence[AgentEpisode]]) -> None:
        """Judge one tick's games, and give each result to its learning behaviour's recorder."""
        if not any(map(self._teams.is_self_play, self._behaviors)):
            return
        learners = self._learners[player]
        outcomes = []
        contestants = {
            each.team for each in self._brains if self._teams.is_self_play(each.behavior)
        }
        for brain, episodes in ended.items():
            if brain.team in contestants and not self._teams.is_self_play(brain.behavior):
                continue  # such as a bystander that has the default Team Id
            own = [each.outcome(brain.team) for each in episodes if each.is_last]
            outcomes += own
            if self._teams.is_self_play(brain.behavior) and not self._teams.is_opponent(brain):
                learners |= dict.fromkeys(own, brain.behavior)
        if not outcomes:
            return

        def running_since() -> set[int]:
            return set().union(*(each.first_ticks(player) for each in self._behaviors.values()))

        for outcome, result in self._judges[player].judge(outcomes, running_since):
            behavior = learners.pop(outcome, None)
            if behavior is not None:
                points = None if result is None or result.is_timeout else result.points
                shares = self._teams.opponent_shares(player, outcome.first_tick)
                self._behaviors[behavior].recorder.games.append(Game(points, shares))

    def cut(self, player: Player) -> None:
        """Forget the unfinished games of a player that was reset or restarted."""
        self._judges[player].forget_running_games()
        self._learners[player].clear()
