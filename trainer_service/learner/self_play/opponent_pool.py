"""Past policies used as self-play opponents, with their Elo ratings."""

from collections import deque
from collections.abc import Mapping

import numpy as np

from trainer_service.config.behavior import SelfPlaySettings
from trainer_service.core.protocol import LATEST_SNAPSHOT
from trainer_service.core.scoring.games import DRAW
from trainer_service.core.scoring.score import Score, score_rating
from trainer_service.runs.metadata import SelfPlayState

_RATINGS_PAST_WINDOW = 256  # Players use an evicted snapshot until their next opponent swap.
_RECENT_GAMES = 400
# Ratings mean something once this share of the games, or this many games, have had a winner.
_MIN_DECIDED_SHARE = 0.02
_MANY_DECIDED_GAMES = 100


class OpponentPool:
    """One behaviour's snapshots, numbered from 1.

    Attributes:
        snapshots: Each snapshot's serialised weights, oldest first.
        ratings: Each snapshot's Elo rating, and the learning policy's under `LATEST_SNAPSHOT`.
        saved_step: The step of the newest snapshot.
        turn_steps: The behaviour's steps since the last change of the learning team.
        games: How many games have ended, of which `decided_games` had a winner.
        results: The points of the last games that were rated.
    """

    def __init__(
        self, settings: SelfPlaySettings, start: SelfPlayState, snapshots: Mapping[int, bytes]
    ) -> None:
        self.settings = settings
        self.snapshots = dict(sorted(snapshots.items())[-settings.window :])
        self.ratings = {LATEST_SNAPSHOT: settings.initial_elo, **start.ratings}
        self.saved_step = start.saved_step
        self.turn_steps = start.turn_steps
        self.games = start.games
        self.decided_games = start.decided_games
        self.results = deque(start.results, _RECENT_GAMES)

    @property
    def has_winners(self) -> bool:
        """Whether enough games have had a winner for the ratings to mean something."""
        return self.decided_games > min(_MIN_DECIDED_SHARE * self.games, _MANY_DECIDED_GAMES)

    def score(self) -> Score | None:
        if not self.has_winners:
            return None
        return score_rating(self.ratings[LATEST_SNAPSHOT], self.results)

    def count_game(self, result: float | None) -> None:
        self.games += 1
        if result is None:
            return
        self.results.append(result)
        if result != DRAW:
            self.decided_games += 1

    def add_snapshot_if_due(self, step: int, weights: bytes) -> None:
        """Add a snapshot at the start, and then at each multiple of `save_steps`."""
        save_steps = self.settings.save_steps
        window = self.settings.window
        if self.snapshots and step // save_steps <= self.saved_step // save_steps:
            return
        number = max(self.ratings) + 1
        self.saved_step = step
        self.snapshots[number] = weights
        self.ratings[number] = self.ratings[LATEST_SNAPSHOT]
        self.snapshots.pop(number - window, None)
        expired = number - window - _RATINGS_PAST_WINDOW
        if expired > LATEST_SNAPSHOT:
            self.ratings.pop(expired, None)

    def sample(self, rng: np.random.Generator) -> int:
        """Choose an opponent, and return its snapshot number."""
        if rng.random() < self.settings.play_against_latest_model_ratio:
            return LATEST_SNAPSHOT
        return int(rng.choice(list(self.snapshots)))
