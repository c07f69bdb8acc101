"""Ranking a run's checkpoints: by return, or under self-play by a tournament."""

import logging
from collections.abc import Iterator, Mapping
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from corral.evaluation.matches import Games, find_sides, play_match
from corral.evaluation.models import ModelFile, ModelSet, find_checkpoint_files
from corral.evaluation.scores import combined_return, score_models
from corral.evaluation.session import Session
from trainer_service.config.loading import load_configuration
from trainer_service.core.confidence import Estimate
from trainer_service.core.errors import CorralError
from trainer_service.runs.run_folder import RunFolder

log = logging.getLogger(__name__)


class RankedCheckpoint(NamedTuple):
    """One checkpoint's result.

    Attributes:
        score: The mean return with group return, or in a tournament the share of the points.
        games: Only in a tournament.
    """

    behavior: str
    step: int
    model: str
    score: Estimate
    games: Games | None = None


def rank_checkpoints(session: Session, run: Path) -> list[RankedCheckpoint]:
    """Rank each behaviour's checkpoints, best first. The others play with their last models.

    Raises:
        CorralError: The run has no checkpoints, the scene has failed, or it was stopped.
    """
    folder, ranking = RunFolder.at(run), []
    settings = load_configuration(folder.configuration).settings
    for name, stem in folder.stems.items():
        files = find_checkpoint_files(run / stem)
        is_tournament = settings.for_behavior(name).self_play and len(files) > 1
        results = (_play_tournament if is_tournament else _play_each)(session, name, files)
        ranking += sorted(results, key=lambda each: (-each.score.mean, -each.step))
    if not ranking:
        raise CorralError(f"{run} has no checkpoints of a behavior in this scene.")
    return ranking


def _lineup(session: Session, behavior: str, file: Path) -> ModelSet:
    return session.models.overridden_by(session.loader.load([ModelFile(file, behavior)]))


def _play_each(
    session: Session, behavior: str, files: Mapping[int, Path]
) -> Iterator[RankedCheckpoint]:
    for number, (step, file) in enumerate(files.items(), start=1):
        log.info("Playing %s, %d of %d.", file.name, number, len(files))
        results = score_models(session, _lineup(session, behavior, file))
        if results[0].reward and not any(each.behavior == behavior for each in results):
            return
        yield RankedCheckpoint(behavior, step, str(file), combined_return(results, behavior))


def _play_tournament(
    session: Session, behavior: str, files: Mapping[int, Path]
) -> Iterator[RankedCheckpoint]:
    sides, totals = find_sides(session), dict.fromkeys(files, Games())
    lineups = {step: _lineup(session, behavior, file) for step, file in files.items()}
    pairs = list(combinations(files, 2))
    games_per_pair = -(-session.request.episodes // (len(files) - 1))
    for number, (early, late) in enumerate(pairs, start=1):
        log.info(
            "%s: step %d against %d, match %d of %d.", behavior, early, late, number, len(pairs)
        )
        games, _ = play_match(session, sides, (lineups[early], lineups[late]), games_per_pair)
        totals[early] += games
        totals[late] += games.for_opponent()
    for step, games in totals.items():
        yield RankedCheckpoint(behavior, step, str(files[step]), games.share, games)
