"""Experience that is ready for an update."""

from dataclasses import dataclass

from trainer_service.core.arrays import Bools, Ints
from trainer_service.core.fragment import Fragment


@dataclass(frozen=True)
class Trajectories:
    """Steps, each a decision row and its agent's next row, grouped by episode in time order.

    Attributes:
        rows: The table that the indices point into.
        decision: [N] The row with each step's observation and action.
        outcome: [N] The row with its reward and next observation.
        is_last: [N] Whether the step ends a trajectory, which is then bootstrapped.
        episode: [N] A number that an episode keeps from one update to the next.
        open_episodes: The episodes that will bring more steps.
    """

    rows: Fragment
    decision: Ints
    outcome: Ints
    is_last: Bools
    episode: Ints
    open_episodes: frozenset[int]

    def __len__(self) -> int:
        return len(self.decision)
