"""How far an agent has come beside what it imitates: a teacher, or recordings."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

_CLOSE = 0.001  # a KL divergence, or about that for continuous actions
_MIN_STEPS = 4000
_MIN_GAIN = 0.1  # the share by which the distance must fall from one quarter of the run to the next


def chance_of_lead(returns: Sequence[float], recorded: Sequence[float]) -> float:
    """Return the chance that an agent's return is above a recording's.

    A tie counts for little, since both may be 0 in a scene whose reward neither has earned.
    """
    own, theirs = np.meshgrid(returns, recorded, sparse=True)
    is_tie = np.isclose(own, theirs, rtol=1e-4)
    return float(np.where(is_tie, 0.15, own > theirs).mean())


class ImitationProgress:
    """Follows the distance between a student's actions and its teacher's.

    Attributes:
        is_done: Whether the student is close to its teacher, or is getting no closer.
    """

    def __init__(self) -> None:
        self.is_done = False
        self._distances: list[tuple[int, float]] = []  # with the step of each update

    def add(self, step: int, distance: float | None) -> None:
        """Record an update. Without a distance, the teaching is over."""
        if distance is None or distance < _CLOSE:
            self.is_done = True
            return
        self._distances.append((step, distance))
        steps = step - self._distances[0][0]
        third_quarter = self._distances_between(step - steps / 2, step - steps / 4)
        fourth_quarter = self._distances_between(step - steps / 4, step)
        if steps >= _MIN_STEPS and third_quarter:
            self.is_done = fmean(fourth_quarter) > (1 - _MIN_GAIN) * fmean(third_quarter)

    def _distances_between(self, after_step: float, last_step: float) -> list[float]:
        return [distance for step, distance in self._distances if after_step < step <= last_step]
