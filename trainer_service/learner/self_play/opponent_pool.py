"""One behaviour's earlier selves, and how they and it are rated."""

from collections.abc import Mapping

import numpy as np

from trainer_service.config.behavior import SelfPlaySettings
from trainer_service.core.protocol import LATEST
from trainer_service.storage.metadata import SelfPlayState

_RATINGS_PAST_WINDOW = 256  # A snapshot that has left the pool plays on until its next swap.


class OpponentPool:
    """A pool of snapshots, numbered from 1. The league changes it, under the league's lock.

    Attributes:
        pool: Each snapshot's weights, oldest first.
        ratings: Each snapshot's ELO, and under `LATEST` that of the policy that learns.
        saved_step: The step of the newest snapshot.
        turn_steps: How many steps the behaviour has had since the last change of team.
    """

    def __init__(
        self, settings: SelfPlaySettings, start: SelfPlayState, pool: Mapping[int, bytes]
    ) -> None:
        """Start afresh, or where a resumed run left off.

        Args:
            settings: The behaviour's `self_play`.
            start: Where to start.
            pool: The weights that go with that.
        """
        self.settings = settings
        self.pool = dict(sorted(pool.items())[-settings.window :])
        self.ratings = {LATEST: settings.initial_elo, **start.ratings}
        self.saved_step, self.turn_steps = start.saved_step, start.turn_steps

    def save_if_due(self, step: int, weights: bytes) -> None:
        """Take a snapshot at first, and then at each multiple of `save_steps`.

        Args:
            step: The behaviour's.
            weights: Its policy, as the last update left it.
        """
        every, window = self.settings.save_steps, self.settings.window
        if self.pool and step // every <= self.saved_step // every:
            return
        number, self.saved_step = max(self.ratings) + 1, step
        self.pool[number], self.ratings[number] = weights, self.ratings[LATEST]
        self.pool.pop(number - window, None)
        if (forgotten := number - window - _RATINGS_PAST_WINDOW) > LATEST:
            self.ratings.pop(forgotten, None)

    def draw(self, rng: np.random.Generator) -> int:
        """Choose an opponent, and return its number.

        Args:
            rng: The league's.
        """
        if rng.random() < self.settings.play_against_latest_model_ratio:
            return LATEST
        return int(rng.choice(list(self.pool)))


def expected_result(rating: float, opponents_rating: float) -> float:
    """Predict a game by Elo's formula, from 0 for a sure loss to 1 for a sure win.

    Args:
        rating: Of the side in question.
        opponents_rating: Of the other.
    """
    return float(1 / (1 + 10 ** min((opponents_rating - rating) / 400, 300)))
