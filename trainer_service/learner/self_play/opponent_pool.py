"""The policies that may play a behaviour's agents as opponents, with their Elo ratings."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Literal

import numpy as np

from trainer_service.config.behavior import SelfPlaySettings
from trainer_service.core.protocol import (
    ERRATIC_SNAPSHOT,
    LATEST_SNAPSHOT,
    Contestant,
    OutsideModel,
)
from trainer_service.core.scoring.games import DRAW
from trainer_service.core.scoring.score import Score, score_rating
from trainer_service.core.scoring.tally import Games
from trainer_service.runs.metadata import MatchRecord, SelfPlayState
from trainer_service.runs.skill_levels import most_crowded

_RATINGS_PAST_WINDOW = 256  # Players use an evicted snapshot until their episodes end.
_RECENT_GAMES = 400
# Ratings mean something once this share of the games, or this many games, have had a winner.
_MIN_DECIDED_SHARE = 0.02
_MANY_DECIDED_GAMES = 100
_LEAST_WEIGHT = 0.02  # Even an opponent that always loses is drawn now and then.
_OUTSIDE_SHARE = 0.5  # of the draws that are not the present policy, so that win rates stay fresh

PoolKind = Literal["self_play", "versus", "frozen"]
_Records = defaultdict[Contestant, dict[int, Games]]  # by opponent, and by the policy's own team


class OpponentPool:
    """One behaviour's snapshots, numbered from 1, and its outside models, numbered below 0.

    Attributes:
        kind: Only `self_play` has snapshots. Under `frozen`, the behaviour never learns.
        snapshots: Each snapshot's serialised weights, oldest first.
        steps: The step of each snapshot.
        ratings: Each opponent's Elo rating, and the learning policy's under `LATEST_SNAPSHOT`.
        records: The games that the policy played on its way to each snapshot, and under
            `LATEST_SNAPSHOT` those since the newest.
        protected: A snapshot that thinning must keep.
        saved_step: The step of the newest snapshot.
        turn_steps: The behaviour's steps since the last change of the learning team.
        games: How many games have ended, of which `decided_games` had a winner.
        results: The points of the last games that were rated.
    """

    def __init__(
        self,
        settings: SelfPlaySettings,
        start: SelfPlayState,
        snapshots: Mapping[int, bytes],
        outside: Mapping[int, OutsideModel] = {},
        kind: PoolKind = "self_play",
    ) -> None:
        self.settings = settings
        self.kind = kind
        self.outside = outside
        self.snapshots = dict(sorted(snapshots.items()))
        newest = max(self.snapshots, default=0)
        self.steps = {  # An older format has no steps, but its snapshots are evenly spaced.
            number: start.steps.get(
                number, max(0, start.saved_step - (newest - number) * settings.save_steps)
            )
            for number in self.snapshots
        }
        rating = start.ratings.get(LATEST_SNAPSHOT, settings.initial_elo)
        self.ratings = {**dict.fromkeys([LATEST_SNAPSHOT, *outside], rating), **start.ratings}
        self.records: defaultdict[int, _Records] = defaultdict(lambda: defaultdict(dict))
        for number, opponent, team, games in start.records:
            if number == LATEST_SNAPSHOT or number in self.snapshots:
                self.records[number][opponent][team] = games
        self.protected: int | None = None
        self.saved_step = start.saved_step
        self.turn_steps = start.turn_steps
        self.games = start.games
        self.decided_games = start.decided_games
        self.results = deque(start.results, _RECENT_GAMES)
        self._shrink_to_window()

    @property
    def has_winners(self) -> bool:
        """Whether enough games have had a winner for the ratings to mean something."""
        return self.decided_games > min(_MIN_DECIDED_SHARE * self.games, _MANY_DECIDED_GAMES)

    def score(self) -> Score | None:
        if not self.has_winners:
            return None
        return score_rating(self.ratings[LATEST_SNAPSHOT], self.results)

    def state(self, learning_team: int | None) -> SelfPlayState:
        records = [
            MatchRecord(number, opponent, team, games)
            for number, by_opponent in self.records.items()
            for opponent, by_team in by_opponent.items()
            for team, games in by_team.items()
        ]
        return SelfPlayState(
            ratings=dict(self.ratings),
            saved_step=self.saved_step,
            learning_team=learning_team,
            turn_steps=self.turn_steps,
            games=self.games,
            decided_games=self.decided_games,
            results=list(self.results),
            steps=dict(self.steps),
            records=records,
        )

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
        is_early = self.snapshots and step // save_steps <= self.saved_step // save_steps
        if is_early or self.kind != "self_play":
            return
        number = max(self.ratings) + 1
        self.saved_step = step
        self.snapshots[number] = weights
        self.steps[number] = step
        self.ratings[number] = self.ratings[LATEST_SNAPSHOT]
        if LATEST_SNAPSHOT in self.records:
            self.records[number] = self.records.pop(LATEST_SNAPSHOT)
        self._shrink_to_window()
        newest_expired = number - self.settings.window - _RATINGS_PAST_WINDOW
        for evicted in self.ratings.keys() - self.snapshots.keys():
            if LATEST_SNAPSHOT < evicted <= newest_expired:
                del self.ratings[evicted]

    def sample(self, rng: np.random.Generator, win_share: Callable[[int], float]) -> int:
        """Choose an opponent, and return its number.

        Args:
            win_share: Returns the share of the points that an opponent takes from the learners.
        """
        if self.kind != "self_play":
            return int(rng.choice(list(self.outside)))
        if self.settings.erratic_ratio and rng.random() < self.settings.erratic_ratio:
            return ERRATIC_SNAPSHOT
        if rng.random() < self.settings.play_against_latest_model_ratio:
            return LATEST_SNAPSHOT
        is_outside = self.outside and rng.random() < _OUTSIDE_SHARE
        numbers = list(self.outside if is_outside else self.snapshots)
        if not self.settings.prioritized:
            return int(rng.choice(numbers))
        # AlphaStar's prioritised fictitious self-play.
        weights = np.array([win_share(number) ** 2 + _LEAST_WEIGHT for number in numbers])
        return int(rng.choice(numbers, p=weights / weights.sum()))

    def _shrink_to_window(self) -> None:
        while len(self.snapshots) > self.settings.window:
            numbers = list(self.snapshots)
            evicted = numbers[0]
            if self.settings.prioritized and len(numbers) > 3:
                # The first and the last always stay.
                inner = [number for number in numbers[1:-1] if number != self.protected]
                candidates = [numbers[0], *inner, numbers[-1]]
                evicted = candidates[most_crowded([self.steps[each] for each in candidates])]
            del self.snapshots[evicted]
            del self.steps[evicted]
            self.records.pop(evicted, None)
