"""Ranking a run's checkpoints: by return, or under self-play by a tournament."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from corral.evaluation.matches import Games, play_tournament
from corral.evaluation.models import ModelFile, ModelSet
from corral.evaluation.scores import behavior_score, score_models
from corral.evaluation.session import Session
from trainer_service.core.errors import CorralError
from trainer_service.core.scoring.confidence import Estimate
from trainer_service.core.scoring.limits import describe_breaches
from trainer_service.runs.stored_run import StoredRun

log = logging.getLogger(__name__)


class RankedCheckpoint(NamedTuple):
    """One checkpoint's result.

    Attributes:
        score: The mean return with group return, or in a tournament the share of the points.
        games: Only in a tournament.
        breaches: A sentence for each of the run's limits that does not hold.
    """

    behavior: str
    step: int
    model: str
    score: Estimate
    games: Games | None = None
    breaches: Sequence[str] = ()


def rank_checkpoints(session: Session, run: Path) -> list[RankedCheckpoint]:
    """Rank each behaviour's checkpoints, best first. Other behaviours use their last models.

    Raises:
        CorralError: The run has no checkpoints, the scene has failed, or the user has stopped it.
    """
    stored = StoredRun(run)
    settings = stored.settings()
    ranking = []
    for name in stored.behaviors:
        files = stored.policies(name)
        if settings.for_behavior(name).self_play and len(files) > 1:
            results = _play_tournament(session, name, files)
        else:
            results = _play_each(session, name, files)
        ranking += sorted(
            results, key=lambda each: (len(each.breaches), -each.score.mean, -each.step)
        )
    if not ranking:
        raise CorralError(f"{run} has no checkpoints of a behavior in this scene.")
    return ranking


def lineup(session: Session, behavior: str, file: Path) -> ModelSet:
    """Return the session's models, with this file playing one behaviour."""
    return session.models.overridden_by(session.loader.load([ModelFile(file, behavior)]))


def _play_each(
    session: Session, behavior: str, files: Mapping[int, Path]
) -> Iterator[RankedCheckpoint]:
    for number, (step, file) in enumerate(files.items(), start=1):
        log.info("Playing %s, %d of %d.", file.name, number, len(files))
        results = score_models(session, lineup(session, behavior, file))
        has_scores = results[0].reward is not None
        if has_scores and not any(each.behavior == behavior for each in results):
            return  # The behaviour is not in this scene.
        score = behavior_score(results, behavior)
        breaches = describe_breaches(session.models.limits(behavior), score.stats)
        yield RankedCheckpoint(behavior, step, str(file), score.estimate, breaches=breaches)


def _play_tournament(
    session: Session, behavior: str, files: Mapping[int, Path]
) -> Iterator[RankedCheckpoint]:
    lineups = {file.name: lineup(session, behavior, file) for file in files.values()}
    totals = play_tournament(session, lineups)
    for step, file in files.items():
        games = totals[file.name]
        yield RankedCheckpoint(behavior, step, str(file), games.share, games)
