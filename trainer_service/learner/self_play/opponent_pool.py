"""Past policies used as self-play opponents, with their Elo ratings."""

from collections.abc import Mapping

import numpy as np

from trainer_service.config.behavior import SelfPlaySettings
from trainer_service.core.protocol import LATEST_SNAPSHOT
from trainer_service.runs.metadata import SelfPlayState

_RATINGS_PAST_WINDOW = 256  # Players use an evicted snapshot until their next opponent swap.


class OpponentPool:
    """One behaviour's snapshots, numbered from 1.

    Attributes:
        snapshots: Each snapshot's serialised weights, oldest first.
        ratings: Each snapshot's Elo rating, and the learning policy's under `LATEST_SNAPSHOT`.
        saved_step: The step of the newest snapshot.
        turn_steps: The behaviour's steps since the last change of the learning team.
    """

    def __init__(
        self, settings: SelfPlaySettings, start: SelfPlayState, snapshots: Mapping[int, bytes]
    ) -> None:
        self.settings = settings
        self.snapshots = dict(sorted(snapshots.items())[-settings.window :])
        self.ratings = {LATEST_SNAPSHOT: settings.initial_elo, **start.ratings}
        self.saved_step, self.turn_steps = start.saved_step, start.turn_steps

    def add_snapshot_if_due(self, step: int, weights: bytes) -> None:
        """Add a snapshot at the start, and then at each multiple of `save_steps`."""
        save_steps, window = self.settings.save_steps, self.settings.window
        if self.snapshots and step // save_steps <= self.saved_step // save_steps:
            return
        number, self.saved_step = max(self.ratings) + 1, step
        self.snapshots[number], self.ratings[number] = weights, self.ratings[LATEST_SNAPSHOT]
        self.snapshots.pop(number - window, None)
        if (expired := number - window - _RATINGS_PAST_WINDOW) > LATEST_SNAPSHOT:
            self.ratings.pop(expired, None)

    def sample(self, rng: np.random.Generator) -> int:
        """Choose an opponent, and return its snapshot number."""
        if rng.random() < self.settings.play_against_latest_model_ratio:
            return LATEST_SNAPSHOT
        return int(rng.choice(list(self.snapshots)))


def expected_result(rating: float, opponent_rating: float) -> float:
    """Return Elo's expected score, from 0 for a sure loss to 1 for a sure win."""
    return float(1 / (1 + 10 ** min((opponent_rating - rating) / 400, 300)))
