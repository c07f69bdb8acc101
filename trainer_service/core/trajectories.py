"""Experience that is ready for an update."""

from dataclasses import dataclass
from typing import NamedTuple

from trainer_service.core.arrays import Bools, Floats, Ints
from trainer_service.core.fragment import Fragment


class Groups(NamedTuple):
    """Each row's group, as it stood at that row's tick. An agent without one is a group of one.

    Attributes:
        members: [R, G] The newest row of each member, padded with -1.
        mates_reward: [R] What the others have earned since the agent's previous row.
        is_over: [R] Whether the whole group has ended for good.
    """

    members: Ints
    mates_reward: Floats
    is_over: Bools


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
        groups: Only for an algorithm that looks at them.
    """

    rows: Fragment
    decision: Ints
    outcome: Ints
    is_last: Bools
    episode: Ints
    open_episodes: frozenset[int]
    groups: Groups | None = None

    def __len__(self) -> int:
        return len(self.decision)
