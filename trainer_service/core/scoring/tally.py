"""Adding up one contestant's games."""

import math
from dataclasses import dataclass
from typing import Self

from trainer_service.core.scoring.confidence import Estimate, estimate_share
from trainer_service.core.scoring.games import DRAW, LOSS, WIN


@dataclass(frozen=True)
class Games:
    """One contestant's results. A game's margin is the `margin` of its `GameResult`.

    Attributes:
        margin: The sum of the margins.
        stakes: The sum of the margins' sizes.
        squares: The sum of the margins' squares.
    """

    wins: int = 0
    draws: int = 0
    losses: int = 0
    margin: float = 0.0
    stakes: float = 0.0
    squares: float = 0.0

    @classmethod
    def one(cls, result: float, margin: float) -> Self:
        return cls(
            wins=int(result == WIN),
            draws=int(result == DRAW),
            losses=int(result == LOSS),
            margin=margin,
            stakes=abs(margin),
            squares=margin**2,
        )

    @classmethod
    def by_margin(cls, margin: float) -> Self:
        """Count a game among several sides as won if it is won on average."""
        if margin == 0:
            return cls.one(DRAW, margin)
        return cls.one(WIN if margin > 0 else LOSS, margin)

    def __add__(self, other: "Games") -> "Games":
        return Games(
            self.wins + other.wins,
            self.draws + other.draws,
            self.losses + other.losses,
            self.margin + other.margin,
            self.stakes + other.stakes,
            self.squares + other.squares,
        )

    def for_opponent(self) -> "Games":
        return Games(self.losses, self.draws, self.wins, -self.margin, self.stakes, self.squares)

    @property
    def count(self) -> int:
        return self.wins + self.draws + self.losses

    @property
    def counts(self) -> dict[str, int]:
        return {"wins": self.wins, "draws": self.draws, "losses": self.losses}

    @property
    def share(self) -> Estimate:
        """The share of the points, with a draw as half a win."""
        return estimate_share(self.wins + self.draws / 2, self.count)

    @property
    def weighted_share(self) -> Estimate:
        """As `share`, but a win by twice the margin counts twice.

        In a game such as poker, a player can win most hands and still lose.
        """
        decided = self.wins + self.losses
        if not (self.squares and decided):
            return estimate_share(self.count / 2, self.count)
        lead = self.margin / self.stakes * decided / self.count
        # Kish's effective sample size, since a few large margins say less than many equal ones.
        samples = max(1, round(self.count * min(1.0, self.stakes**2 / (decided * self.squares))))
        return estimate_share(samples * (1 + lead) / 2, samples)

    @property
    def is_clear_loss(self) -> bool:
        return (self.weighted_share.high or WIN) < DRAW

    @property
    def lead(self) -> Estimate:
        """Half of the mean margin, which in a zero-sum game is the mean reward."""
        mean = self.margin / self.count
        variance = max(0.0, self.squares - self.count * mean**2) / max(1, self.count - 1)
        return Estimate.from_error(mean / 2, math.sqrt(variance / self.count) / 2, self.count)
