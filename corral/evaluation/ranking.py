"""Ranking a run's checkpoints: by return, or under self-play by a tournament."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

from corral.evaluation.matches import play_tournament
from corral.evaluation.models import ModelFile, ModelSet
from corral.evaluation.scores import behavior_score, score_models
from corral.evaluation.session import Session
from trainer_service.core.errors import CorralError
from trainer_service.core.scoring.confidence import Estimate
from trainer_service.core.scoring.games import DRAW
from trainer_service.core.scoring.limits import describe_breaches
from trainer_service.core.scoring.tally import Games
from trainer_service.runs.stored_run import StoredRun

log = logging.getLogger(__name__)


class RankedCheckpoint(NamedTuple):
    """One checkpoint's result.

    Attributes:
        score: The mean return with group return, or in a tournament the share of the points.
        games: Only in a tournament.
        breaches: A sentence for each of the run's limits that does not hold.
        against: In a tournament, the games against each other checkpoint, by its step.
    """

    behavior: str
    step: int
    model: str
    score: Estimate
    games: Games | None = None
    breaches: Sequence[str] = ()
    against: Mapping[int, Games] = {}

    @property
    def order(self) -> tuple[float, ...]:
        """Sorts the best first. A tournament goes by the fewest defeats, and then the mildest."""
        if self.games is None:
            return len(self.breaches), -self.score.mean, -self.step
        # A defeat counts only as far as it is sure, since each pair has played few games.
        worst = min(DRAW, *(each.weighted_share.high or DRAW for each in self.against.values()))
        defeats = sum(each.is_clear_loss for each in self.against.values())
        return defeats, -worst, -self.games.weighted_share.mean, -self.step


def rank_checkpoints(session: Session, run: Path) -> list[RankedCheckpoint]:
    """Rank each behaviour's checkpoints, best first. Bystanders use their last models.

    Raises:
        CorralError: The run has no checkpoints, the scene has failed, or the user has stopped it.
    """
    stored = StoredRun(run)
    settings = stored.settings()
    frozen = stored.frozen_models()
    policies = {name: stored.policies(name) for name in stored.behaviors if name not in frozen}
    contestants = {
        name: files
        for name, files in policies.items()
        if files and settings.for_behavior(name).has_opponents
    }
    ranking = []
    for name, files in policies.items():
        if name in contestants and len(files) > 1:
            results = _play_tournament(session, name, contestants)
        else:
            results = _play_each(session, name, files)
        ranking += sorted(results, key=lambda each: each.order)
    if not ranking:
        raise CorralError(f"{run} has no checkpoints of a behavior in this scene.")
    return ranking


def find_cycle(ranking: Sequence[RankedCheckpoint]) -> tuple[int, int, int] | None:
    """Return the steps of three checkpoints that each clearly beat the next, in a circle."""
    wins = {
        (step, each.step)
        for each in ranking
        for step, games in each.against.items()
        if games.is_clear_loss
    }
    for first, second, third in permutations(sorted({winner for winner, _ in wins}), 3):
        if {(first, second), (second, third), (third, first)} <= wins:
            return first, second, third
    return None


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
    session: Session, behavior: str, contestants: Mapping[str, Mapping[int, Path]]
) -> Iterator[RankedCheckpoint]:
    """Unlike sides cannot meet themselves, so each checkpoint brings the others of its time."""
    files = contestants[behavior]
    lineups = {}
    for step, file in files.items():
        progress = step / max(1, *files)
        team = [ModelFile(_at_progress(each, progress), name) for name, each in contestants.items()]
        lineups[file.name] = session.models.overridden_by(session.loader.load(team))
    table = play_tournament(session, lineups)
    for step, file in files.items():
        row = table[file.name]
        against = {other: row[each.name] for other, each in files.items() if other != step}
        games = sum(against.values(), Games())
        yield RankedCheckpoint(behavior, step, str(file), games.share, games, against=against)


def _at_progress(files: Mapping[int, Path], progress: float) -> Path:
    """Pick the file that is nearest to a share of its behaviour's last step."""
    return files[min(files, key=lambda step: abs(step - progress * max(files)))]
