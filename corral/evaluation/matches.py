"""Playing two sets of models against each other."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

from corral.evaluation.models import ModelSet
from corral.evaluation.session import Session
from trainer_service.core.confidence import Estimate, estimate_share
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import Brain
from trainer_service.core.specs import BehaviorSpec
from workers.evaluation.evaluator import Evaluator
from workers.evaluation.survey import Survey
from workers.evaluation.unity_model import UnityModel

_SURVEY_TICKS = 1000  # In a turn-based game, the second team does not decide at the first step.


@dataclass(frozen=True)
class Games:
    """One contestant's results."""

    wins: int = 0
    draws: int = 0
    losses: int = 0

    def __add__(self, other: "Games") -> "Games":
        return Games(self.wins + other.wins, self.draws + other.draws, self.losses + other.losses)

    def for_opponent(self) -> "Games":
        return Games(self.losses, self.draws, self.wins)

    @property
    def share(self) -> Estimate:
        """The share of the points, with a draw as half a win."""
        return estimate_share(self.wins + self.draws / 2, self.wins + self.draws + self.losses)


class Sides:
    """A scene's first team and the rest, or its first behaviour if all agents share a team."""

    def __init__(self, brains: Collection[Brain]) -> None:
        self.brains, self.first = sorted(brains), min(brains, key=lambda b: (b.team, b.behavior))
        self._has_teams = len({brain.team for brain in brains}) > 1

    def is_first(self, brain: Brain) -> bool:
        return brain.team == self.first.team if self._has_teams else brain == self.first

    def can_play(self, first: ModelSet, second: ModelSet) -> bool:
        in_scene = {brain.behavior for brain in self.brains}
        return all(
            (first if self.is_first(brain) else second).find(brain.behavior, in_scene)
            for brain in self.brains
        )


def find_sides(session: Session) -> Sides:
    """Play at random until two teams have decided, or raise `CorralError` if there is one side."""
    survey = Survey(session.settings.env_settings.seed)

    def brains() -> list[Brain]:
        return [Brain(name, team) for name, each in survey.behaviors.items() for team in each.teams]

    def has_seen_enough() -> bool:
        return len({brain.team for brain in brains()}) > 1 or survey.ticks >= _SURVEY_TICKS

    if not session.play_until(has_seen_enough, survey.step):
        raise CorralError("It was stopped before two teams had appeared.")
    if len(brains()) < 2:
        raise CorralError(
            "The scene has only one team. Give the opponents another Team Id in Behavior "
            "Parameters, or evaluate each model on its own."
        )
    return Sides(brains())


def play_match(
    session: Session, sides: Sides, contestants: Sequence[ModelSet], games: int
) -> tuple[Games, bool]:
    """Return the first contestant's games, and whether the two have swapped sides halfway.

    Raises:
        CorralError: A behaviour has no model, the scene has failed, or the match was stopped.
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
        evaluator = Evaluator(choose, -(-games // len(legs)), games_of=sides.first)
        session.play_to_end(evaluator)
        results = Counter(each.result for each in evaluator.by_brain[sides.first].episodes.finished)
        leg = Games(results[1], results[0.5], results[0])
        total += leg if first is ours else leg.for_opponent()
    return total, len(legs) == 2


def _choose_model(
    sides: Sides,
    first: ModelSet,
    second: ModelSet,
    brain: Brain,
    spec: BehaviorSpec,
    in_scene: Collection[str],
) -> UnityModel:
    return (first if sides.is_first(brain) else second).choose(brain, spec, in_scene)
