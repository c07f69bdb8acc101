"""Turning the episodes that end against opponents into games for the learner's ratings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from trainer_service.core.protocol import Brain, Contestant, Game
from trainer_service.core.scoring.games import GameJudge, GameResult, Outcome
from workers.envs.player import Player
from workers.rollout.behavior import BehaviorRunner, EndedEpisode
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
        # The brain of each learning agent's outcome that awaits its result.
        self._learners: defaultdict[Player, dict[Outcome, Brain]] = defaultdict(dict)

    def add_endings(self, player: Player, ended: Mapping[Brain, Sequence[EndedEpisode]]) -> None:
        """Judge one tick's games, and give each result to its learning behaviour's recorder."""
        if not self._teams.has_opponents:
            return
        learners = self._learners[player]
        outcomes = []
        rivals = {each.team for each in self._brains if self._teams.takes_turns(each.behavior)}
        for brain, episodes in ended.items():
            if brain.team in rivals and not self._teams.takes_turns(brain.behavior):
                continue  # such as a bystander that has the default Team Id
            for episode, role in episodes:
                if episode.is_last:
                    outcome = episode.outcome(brain.team, Contestant(brain.behavior, role.snapshot))
                    outcomes.append(outcome)
                    if role.is_learning:
                        learners[outcome] = brain
        if not outcomes:
            return

        def running_since() -> set[int]:
            return set().union(*(each.first_ticks(player) for each in self._behaviors.values()))

        for outcome, result in self._judges[player].judge(outcomes, running_since):
            if learner := learners.pop(outcome, None):
                game = self._game(player, learner, result)
                self._behaviors[learner.behavior].recorder.games.append(game)

    def cut(self, player: Player) -> None:
        """Forget the unfinished games of a player that was reset or restarted."""
        self._judges[player].forget_running_games()
        self._learners[player].clear()

    def _game(self, player: Player, learner: Brain, result: GameResult | None) -> Game:
        if result is None:
            return Game(None, (), learner.team)
        opponents = result.opponents
        if not opponents:  # The game was judged alone, so the lineup's opponents are the likeliest.
            others = {each.behavior for each in self._brains if each.team != learner.team}
            drawn = self._teams.drawn_snapshots(player).items()
            opponents = tuple(Contestant(name, number) for name, number in drawn if name in others)
        points = None if result.is_timeout else result.points
        return Game(points, opponents, learner.team, result.margin)
