"""Experience arranged into trajectories for an update.

Axes: R rows, N steps, G members of the largest group.
"""

from dataclasses import dataclass
from typing import NamedTuple

from trainer_service.core.arrays import Bools, Floats, Ints
from trainer_service.core.fragment import Fragment


class Groups(NamedTuple):
    """Each row's agent group at that row's tick. An agent without a group is a group of one.

    Attributes:
        members: [R, G] The newest row of each member, padded with -1.
        teammate_reward: [R] The other members' reward since the agent's previous row.
        is_over: [R] Whether the whole group has terminated.
    """

    members: Ints
    teammate_reward: Floats
    is_over: Bools


@dataclass(frozen=True)
class Trajectories:
    """Steps grouped by episode, in time order. A step is a decision row and its agent's next row.

    Attributes:
        rows: The fragment that `decision` and `outcome` index.
        decision: [N] The row with each step's observation and action.
        outcome: [N] The row with each step's reward and next observation.
        is_last: [N] Whether the step ends a trajectory, which is then bootstrapped.
        episode: [N] An episode id that is stable from one update to the next.
        open_episodes: The ids of unfinished episodes, which will have more steps.
        groups: Set only for an algorithm that uses agent groups.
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
