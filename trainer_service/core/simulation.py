"""The environment interface: a `Reply` goes in, and a `Tick` comes out.

`core.fragment` defines the axes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from trainer_service.core.arrays import Array, Bools, Floats, Ints
from trainer_service.core.protocol import Brain, PlayerStat, Sampler
from trainer_service.core.specs import BehaviorSpec


@dataclass(frozen=True)
class AgentSteps:
    """The observations and rewards of some agents of one brain, at one tick."""

    spec: BehaviorSpec
    agent: Ints  # [R] ids
    kind: Ints  # [R] RowKind
    observations: tuple[Array, ...]  # [R, *shape] for each sensor
    action_mask: Bools  # [R, C] true where a choice is allowed
    reward: Floats  # [R] since the agent's previous entry
    group_reward: Floats  # [R]
    group: Ints  # [R] 0 for none

    def __len__(self) -> int:
        return len(self.agent)

    def select(self, rows: Bools) -> "AgentSteps":
        """Copy the rows where the mask, [R], is true."""
        return AgentSteps(
            self.spec,
            agent=self.agent[rows],
            kind=self.kind[rows],
            observations=tuple(readings[rows] for readings in self.observations),
            action_mask=self.action_mask[rows],
            reward=self.reward[rows],
            group_reward=self.group_reward[rows],
            group=self.group[rows],
        )


@dataclass(frozen=True)
class Tick:
    """One message from a player.

    An agent may be in both mappings: its episode ended, and the next one needs its first decision.

    Attributes:
        endings: The agents whose episode ended.
        decisions: The agents that wait for an action.
        stats: The values that the scene recorded with Unity's StatsRecorder.
        is_first: The simulation has just started, so any agents seen before are gone.
    """

    endings: Mapping[Brain, AgentSteps] = field(default_factory=dict)
    decisions: Mapping[Brain, AgentSteps] = field(default_factory=dict)
    stats: Sequence[PlayerStat] = ()
    is_first: bool = False


class Actions(NamedTuple):
    """One action for each deciding agent of a brain, as the simulation applies it."""

    continuous: Floats  # [R, K] within [-1, 1]
    discrete: Ints  # [R, D]


@dataclass(frozen=True)
class Reply:
    """The trainer's response to a tick.

    Attributes:
        actions: One for each of the tick's decisions, in the same order.
        parameters: Environment parameters to set before stepping.
        reset: Restart every agent's episode, ignoring the actions.
    """

    actions: Mapping[Brain, Actions] = field(default_factory=dict)
    parameters: Mapping[str, Sampler] = field(default_factory=dict)
    reset: bool = False


class SyncEnvironment(Protocol):
    """An environment that is stepped synchronously."""

    def step(self, reply: Reply) -> Tick:
        """Simulate until an agent needs a decision or ends its episode.

        `reply` answers the previous tick. The first reply must be a reset.
        """

    def close(self) -> None:
        """Release the environment's resources."""
        return
