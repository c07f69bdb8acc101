"""Policies of a run that are spread from its first score to its best, for easier opponents."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from trainer_service.core.errors import CorralError
from trainer_service.runs.checkpoint import Checkpoint, read_checkpoint
from trainer_service.runs.metadata import Score, find_checkpoints

_LEVELS = 8  # with the best


def add_best(levels: Sequence[Checkpoint], best: Checkpoint) -> list[Checkpoint]:
    """Append a new best, and drop the level whose neighbours are closest if there are too many.

    Only the last level keeps its critic and Adam, which are five times the policy's size.
    """
    kept = [*levels[:-1], *map(_policy_only, levels[-1:]), best]
    if len(kept) > _LEVELS:
        shares = skill_shares(kept)
        del kept[min(range(1, _LEVELS), key=lambda i: shares[i + 1] - shares[i - 1])]
    return kept


def skill_shares(levels: Sequence[Checkpoint]) -> list[float]:
    """Place rising scores from 0 to 1. Lessons get equal parts, as their scores do not compare."""
    by_lesson = groupby(map(_score, levels), key=lambda score: score.lessons)
    lessons = [[each.score for each in scores] for _, scores in by_lesson]
    return [
        (number + ((score - low) / (high - low) if high > low else 1)) / len(lessons)
        for number, scores in enumerate(lessons)
        for low, high in [(scores[0], scores[-1])]
        for score in scores
    ]


def read_levels(folder: Path, best: Checkpoint) -> list[Checkpoint]:
    """Read the intact levels in a behaviour's folder, weakest first and ending with `best`."""
    levels = []
    for path in find_checkpoints(folder, by_skill=True):
        with suppress(CorralError):
            if _score(level := read_checkpoint(path)) < _score(best):
                levels.append(level)
    return [*sorted(levels, key=_score), best]


def _score(checkpoint: Checkpoint) -> Score:
    if checkpoint.metadata.merit is None:
        raise CorralError(f"{checkpoint.path} has no score.")
    return checkpoint.metadata.merit


def _policy_only(checkpoint: Checkpoint) -> Checkpoint:
    tensors = {name: t for name, t in checkpoint.tensors.items() if name.startswith("policy.")}
    return checkpoint._replace(tensors=tensors)
