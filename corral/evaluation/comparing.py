"""Playing several models, or one under several parameters, from one launch of the players."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from corral.evaluation.models import ModelSet
from corral.evaluation.scores import Evaluation, NothingPlayedError, score_models
from corral.evaluation.session import Session
from trainer_service.core.scoring.confidence import LEVEL, Estimate
from workers.envs.environment import PlayerLostError
from workers.evaluation.evaluator import SceneFaultError
from workers.evaluation.survey import Survey

log = logging.getLogger(__name__)

Round = Sequence[Evaluation]
"""The results of one set of models under one set of parameters, for each team of each behaviour."""


class Difference(NamedTuple):
    """How one figure of a model compares with the same figure of another."""

    figure: str
    mean: float
    other_mean: float
    is_clear: bool


def play_rounds(session: Session, *, awaits_all: bool = False) -> tuple[list[Round], int]:
    """Play each contestant under each combination of the swept values, until any is cut short.

    Returns:
        The rounds that were played, and how many of those planned are missing or incomplete.
    """
    contestants = _find_contestants(session)
    sweep = session.request.sweep
    combinations = [dict(zip(sweep, values, strict=True)) for values in product(*sweep.values())]
    planned = list(product(combinations, contestants))
    rounds: list[Round] = []
    for number, (values, models) in enumerate(planned, start=1):
        if len(planned) > 1:
            log.info("Playing round %d of %d.", number, len(planned))
        session.set_parameters(values)
        try:
            rounds.append(score_models(session, models, awaits_all=awaits_all))
        except NothingPlayedError:
            if not rounds:
                raise
            return rounds, len(planned) - len(rounds)
        if not all(each.is_complete for each in rounds[-1]):
            return rounds, len(planned) - len(rounds) + 1
    return rounds, 0


def _find_contestants(session: Session) -> list[ModelSet]:
    """Sources for the same behaviour take turns. The other sources play beside each of them."""
    if len(session.by_source) == 1:
        return [session.models]
    survey = Survey(session.settings.env_settings.seed)
    try:
        session.play_until(lambda: bool(survey.behaviors), survey.step)
    except (PlayerLostError, SceneFaultError) as error:
        session.fault = error  # The round reports it, as it does any other fault.
    owners = [models.behaviors(survey.behaviors) for models in session.by_source]
    if survey.behaviors and not any(each & survey.behaviors.keys() for each in owners):
        return session.by_source  # A lone model plays every behaviour, whatever its name.
    counts = Counter(name for each in owners for name in each)
    rivals: list[ModelSet] = []
    shared: list[ModelSet] = []
    for models, names in zip(session.by_source, owners, strict=True):
        is_rival = any(counts[name] > 1 for name in names)
        (rivals if is_rival else shared).append(models)
    return [ModelSet.joined([rival, *shared]) for rival in rivals] or [session.models]


def rivals_of_first(rounds: Sequence[Round]) -> Iterator[tuple[Evaluation, Evaluation]]:
    """Pair each result with that of the first other model to have played in the same place."""
    firsts: dict[object, Evaluation] = {}
    for results in rounds:
        for each in results:
            first = firsts.setdefault((each.behavior, each.team, *each.parameters.items()), each)
            if first.model != each.model and first.is_complete and each.is_complete:
                yield each, first


def differences(result: Evaluation, other: Evaluation, comparisons: int) -> list[Difference]:
    """Compare the scores, and then the stats. Each of the two has one chance in twenty to mislead.

    Args:
        comparisons: How many pairs of results are compared in all.
    """

    def compare(figure: str, ours: Estimate, theirs: Estimate, tests: int) -> Difference:
        level = 1 - (1 - LEVEL) / (tests * comparisons)
        is_clear = ours.is_clearly_below(theirs, level) or theirs.is_clearly_below(ours, level)
        has_intervals = ours.low is not None and theirs.low is not None
        return Difference(figure, ours.mean, theirs.mean, is_clear and has_intervals)

    assert result.full_score is not None
    assert other.full_score is not None
    keys = sorted(result.stat_estimates.keys() & other.stat_estimates)
    return [
        compare("return", result.full_score.estimate, other.full_score.estimate, 1),
        *(
            compare(key, result.stat_estimates[key], other.stat_estimates[key], len(keys))
            for key in keys
        ),
    ]
