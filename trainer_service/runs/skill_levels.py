"""Policies of a run that are spread from its first to its best, for easier opponents."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Self

from trainer_service.core.errors import CorralError
from trainer_service.core.scoring.limits import Limit, total_excess
from trainer_service.core.scoring.score import Rank, Score
from trainer_service.runs.checkpoint import Checkpoint, read_checkpoint
from trainer_service.runs.metadata import find_checkpoints

_MAX_SCORED = 8  # including the best
_MAX_EARLY = 8


@dataclass(frozen=True)
class SkillLevels:
    """A behaviour's best policy, and weaker policies from earlier in the run.

    Only the best keeps its critic and Adam, which are five times the policy's size.

    Attributes:
        early: Policies from before the first score, oldest first. A scene with long episodes may be
            half learned by then. These policies have no score until they are evaluated.
        scored: Policies that were each the best in their time, weakest first.
    """

    early: Sequence[Checkpoint] = ()
    scored: Sequence[Checkpoint] = ()

    @classmethod
    def read(cls, folder: Path, best: Checkpoint | None) -> Self:
        """Read the intact levels in a behaviour's folder. `best` defaults to the strongest."""
        levels = []
        for path in find_checkpoints(folder, by_skill=True):
            with suppress(CorralError):
                levels.append(read_checkpoint(path))
        early = [each for each in levels if each.metadata.rank is None]
        scored = sorted((each for each in levels if each.metadata.rank), key=_skill)
        if best is not None and best.metadata.rank:
            scored = [*(each for each in scored if _skill(each) < _skill(best)), best]
        return cls(early, scored)

    @property
    def best(self) -> Checkpoint | None:
        return self.scored[-1] if self.scored else None

    @property
    def weaker(self) -> list[Checkpoint]:
        return [*self.early, *self.scored[:-1]]

    def is_beaten_by(self, rank: Rank, score: Score, limits: Sequence[Limit]) -> bool:
        """Compare the lessons, then how far the limits are broken, and then the scores.

        A tie goes to the later policy, which has had more training.
        """
        best = self.best.metadata if self.best else None
        if best is None or best.rank is None:
            return True
        excess = total_excess(limits, score.stats)
        best_excess = total_excess(limits, best.score.stats if best.score else {})
        return (rank.lessons, -excess, rank.value) >= (
            best.rank.lessons,
            -best_excess,
            best.rank.value,
        )

    def with_early(self, checkpoint: Checkpoint) -> Self:
        """Add a policy that has no score. Most are kept from the start, when learning is fast."""
        metadata = checkpoint.metadata.model_copy(update={"score": None})
        kept = [each for each in self.early if each.metadata.step < metadata.step]
        kept.append(_policy_only(checkpoint._replace(metadata=metadata)))
        if len(kept) > _MAX_EARLY:
            del kept[most_crowded([math.sqrt(each.metadata.step) for each in kept])]
        return replace(self, early=kept)

    def with_best(self, best: Checkpoint) -> Self:
        """Add a new best, and drop the level whose neighbours are closest if there are too many."""
        step = best.metadata.step
        kept = [
            _policy_only(level)
            for level in self.scored
            if _skill(level) < _skill(best) and level.metadata.step != step
        ]
        kept.append(best)
        if len(kept) > _MAX_SCORED:
            del kept[most_crowded(skill_shares(kept))]
        early = [level for level in self.early if level.metadata.step != step]
        return replace(self, early=early, scored=kept)


def skill_shares(levels: Sequence[Checkpoint]) -> list[float]:
    """Place rising scores from 0 to 1. Lessons get equal parts, as their scores do not compare."""
    by_lesson = groupby(map(_skill, levels), key=lambda skill: skill[0])
    lessons = [[mean for _, mean in skills] for _, skills in by_lesson]
    shares = []
    for number, means in enumerate(lessons):
        span = means[-1] - means[0]
        for mean in means:
            within_lesson = (mean - means[0]) / span if span else 1.0
            shares.append((number + within_lesson) / len(lessons))
    return shares


def most_crowded(places: Sequence[float]) -> int:
    """Of sorted numbers, return the index of the inner one whose two neighbours are closest."""
    return min(range(1, len(places) - 1), key=lambda i: places[i + 1] - places[i - 1])


def _skill(checkpoint: Checkpoint) -> tuple[int, float]:
    rank = checkpoint.metadata.rank
    score = checkpoint.metadata.score
    assert rank is not None
    return rank.lessons, rank.value if score is None else score.mean


def _policy_only(checkpoint: Checkpoint) -> Checkpoint:
    if all(name.startswith("policy.") for name in checkpoint.tensors):
        return checkpoint
    tensors = {name: t for name, t in checkpoint.tensors.items() if name.startswith("policy.")}
    return checkpoint._replace(tensors=tensors)
