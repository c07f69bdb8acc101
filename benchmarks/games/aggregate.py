"""One figure for a whole suite, with its uncertainty (Agarwal et al., arXiv 2108.13264)."""

import numpy as np

from trainer_service.core.arrays import Array

_RESAMPLES = 5000


def interquartile_mean(scores: Array) -> Array:
    """Average the middle half of the last axis."""
    count = scores.shape[-1]
    middle: Array = np.sort(scores)[..., count // 4 : count - count // 4].mean(axis=-1)
    return middle


def describe_suite(scores: Array) -> str:
    """Format the interquartile mean of [tasks, seeds], with a stratified bootstrap interval."""
    mean = interquartile_mean(scores.ravel())
    tasks, seeds = scores.shape
    if seeds == 1:
        return f"{mean:.2f}"
    drawn = np.random.default_rng(0).integers(seeds, size=(_RESAMPLES, tasks, seeds))
    resampled = np.take_along_axis(scores[None], drawn, axis=2).reshape(_RESAMPLES, -1)
    low, high = np.percentile(interquartile_mean(resampled), [2.5, 97.5])
    return f"{mean:.2f} (95%: {low:.2f} to {high:.2f})"
