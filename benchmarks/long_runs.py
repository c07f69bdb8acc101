"""Making a short run's folder look like a long run's."""

import csv
from pathlib import Path

import numpy as np

from corral import Summary
from trainer_service.core.stats.episode_stats import LESSON_NUMBER


def add_summaries(run: Path, last: Summary, count: int, seed: int = 0) -> None:
    """Append summaries with the tags of the run's `last` one, and noise for their values."""
    # Noise in a lesson's number would show as a change of lesson in every summary.
    tags = [tag for tag in last.scalars if not tag.startswith(LESSON_NUMBER)]
    noise = np.random.default_rng(seed).normal(size=(count, len(tags))).round(8)
    with (run / "run_logs/curves.log").open("a", newline="") as file:
        writer = csv.writer(file)
        for index, values in enumerate(noise.tolist()):
            step = 10**5 + 100 * index
            rows = zip(tags, values, strict=True)
            writer.writerows((last.behavior, step, index, *row) for row in rows)
