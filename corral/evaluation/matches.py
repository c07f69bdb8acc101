"""Playing two sets of models against each other."""

import logging
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import TypeVar

from corral.evaluation.models import ModelSet
from corral.evaluation.session import Session
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import Brain
from trainer_service.core.scoring.tally import Games
from trainer_service.core.specs import BehaviorSpec
from workers.evaluation.evaluator import Evaluator
from workers.evaluation.survey import SeenBehavior, Survey
from workers.rollout.unity_model import UnityModel

log = logging.getLogger(__name__)

_Key = TypeVar("_Key")
HOW_TO_PAY_A_WIN = (
    "End the episodes of all teams in the same step, with EndEpisode or EndGroupEpisode, and pay "
    "the winner more than the others."
)
_SURVEY_TICKS = 1000  # In a turn-based game, the second team does not decide at the first step.


class Sides:
    """A scene's first team and the rest, or its first behaviour if all agents share a team.

    Attributes:
        grouped: The behaviours whose agents are in groups.
    """

    def __init__(self, behaviors: Mapping[str, SeenBehavior]) -> None:
        brains = _brains_of(behaviors)
        self.brains = sorted(brains)
        self.specs = {name: each.spec for name, each in behaviors.items()}
        self.grouped = {name for name, each in behaviors.items() if each.has_groups}
        self.first = min(brains, key=lambda brain: (brain.team, brain.behavior))
        self._has_teams = len({brain.team for brain in brains}) > 1

    def is_first(self, brain: Brain) -> bool:
        return brain.team == self.first.team if self._has_teams else brain == self.first

    def side_of(self, brain: Brain) -> Hashable:
        """Tell all teams apart, since a game among several is won only by beating each."""
        return brain.team if self._has_teams else self.is_first(brain)

    def can_play(self, first: ModelSet, second: ModelSet) -> bool:
        in_scene = {brain.behavior for brain in self.brains}
        for brain in self.brains:
            models = first if self.is_first(brain) else second
            if models.find(brain.behavior, in_scene) is None:
                return False
        return True


def find_sides(session: Session) -> Sides:
    """Play at random until two teams have decided, or raise `CorralError` if there is one side."""
    survey = Survey(session.settings.env_settings.seed)

    def has_seen_enough() -> bool:
        teams = {brain.team for brain in _brains_of(survey.behaviors)}
        return len(teams) > 1 or survey.ticks >= _SURVEY_TICKS

    if not session.play_until(has_seen_enough, survey.step):
        raise CorralError("The evaluation was stopped before two teams had appeared.")
    if len(_brains_of(survey.behaviors)) < 2:
        raise CorralError(
            "The scene has only one team. Give the opponents another Team Id in Behavior "
            "Parameters, or evaluate each model on its own."
        )
    return Sides(survey.behaviors)


def play_match(
    session: Session, sides: Sides, contestants: Sequence[ModelSet], games: int
) -> tuple[Games, bool]:
    """Return the first contestant's games, and whether the two have swapped sides halfway.

    Raises:
        CorralError: A behaviour has no model, the scene has failed, its games have no
            results, or the match was stopped.
    """
    ours, theirs = contestants
    legs = [leg for leg in ((ours, theirs), (theirs, ours)) if sides.can_play(*leg)]
    if not legs:
        listed = ", ".join(f"{brain.behavior} (team {brain.team})" for brain in sides.brains)
        raise CorralError(
            f"The scene has {listed}, and these models cannot play one side each. Assign them "
            "with Behavior=FILE."
        )
    total = Games()
    for first, second in legs:
        choose = partial(_choose_model, sides, first, second)
        leg_games = math.ceil(games / len(legs))
        evaluator = Evaluator(choose, leg_games, games_of=sides.first, side_of=sides.side_of)
        if not session.play(evaluator):
            raise CorralError("The match was stopped before the end, so there is no result.")
        episodes = evaluator.by_brain[sides.first].episodes.finished
        judged = (
            Games.one(each.result, each.margin) for each in episodes if each.result is not None
        )
        leg = sum(judged, Games())
        if 2 * leg.count < leg_games:
            raise CorralError(f"corral cannot tell who won most of the games. {HOW_TO_PAY_A_WIN}")
        total += leg if first is ours else leg.for_opponent()
    return total, len(legs) == 2


def play_tournament(
    session: Session, contestants: Mapping[_Key, ModelSet]
) -> dict[_Key, dict[_Key, Games]]:
    """Play all pairs of contestants. Each contestant gets about the request's number of games.

    Returns:
        Each contestant's games, by opponent.

    Raises:
        CorralError: A match has failed, or no game had a winner.
    """
    sides = find_sides(session)
    table: dict[_Key, dict[_Key, Games]] = {key: {} for key in contestants}
    pairs = list(combinations(contestants, 2))
    games_per_pair = math.ceil(session.request.episodes / (len(contestants) - 1))
    for number, (first, second) in enumerate(pairs, start=1):
        log.info("Match %d of %d: %s against %s.", number, len(pairs), first, second)
        pair = contestants[first], contestants[second]
        games, _ = play_match(session, sides, pair, games_per_pair)
        table[first][second] = games
        table[second][first] = games.for_opponent()
    if not any(games.wins for row in table.values() for games in row.values()):
        raise CorralError(f"Every game was a draw, so there is no ranking. {HOW_TO_PAY_A_WIN}")
    return table


def _brains_of(behaviors: Mapping[str, SeenBehavior]) -> list[Brain]:
    return [Brain(name, team) for name, each in behaviors.items() for team in each.teams]


def _choose_model(
    sides: Sides,
    first: ModelSet,
    second: ModelSet,
    brain: Brain,
    spec: BehaviorSpec,
    in_scene: Collection[str],
) -> UnityModel:
    models = first if sides.is_first(brain) else second
    return models.choose(brain, spec, in_scene)
