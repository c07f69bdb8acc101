"""What a simulation shows at each tick, and what it is told in return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from trainer_service.core.arrays import Array, Bools, Floats, Ints
from trainer_service.core.protocol import Brain, PlayerStat, Sampler
from trainer_service.core.specs import BehaviorSpec


@dataclass(frozen=True)
class Entries:
    """What some agents of one brain have to say at one tick."""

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

    def select(self, rows: Bools) -> "Entries":
        """Copy some of them.

        Args:
            rows: [R] Which.
        """
        columns = {n: column[rows] for n, column in vars(self).items() if hasattr(column, "shape")}
        return replace(
            self, observations=tuple(each[rows] for each in self.observations), **columns
        )


@dataclass(frozen=True)
class Tick:
    """One message from a player.

    An agent may be in both mappings: its episode ended, and the next one needs its first decision.

    Attributes:
        endings: The agents whose episode ended.
        decisions: The agents that wait for an action.
        stats: What the scene gave to Unity's StatsRecorder.
        is_first: The simulation has just started, so any agents seen before are gone.
    """

    endings: Mapping[Brain, Entries] = field(default_factory=dict)
    decisions: Mapping[Brain, Entries] = field(default_factory=dict)
    stats: Sequence[PlayerStat] = ()
    is_first: bool = False


class Actions(NamedTuple):
    """One action for each deciding agent of a brain, as the simulation applies it."""

    continuous: Floats  # [R, K] within [-1, 1]
    discrete: Ints  # [R, D]


@dataclass(frozen=True)
class Reply:
    """The answer to a tick.

    Attributes:
        actions: For the tick's decisions, in their order.
        parameters: Environment parameters to set first.
        reset: Start every agent's episode afresh, ignoring the actions.
    """

    actions: Mapping[Brain, Actions] = field(default_factory=dict)
    parameters: Mapping[str, Sampler] = field(default_factory=dict)
    reset: bool = False


class Steppable(Protocol):
    """Anything that turns replies into ticks."""

    def step(self, reply: Reply) -> Tick:
        """Simulate until some agent has something to say.

        Args:
            reply: The answer to the previous tick; at first, a reset.
        """

    def close(self) -> None:
        """Free whatever it holds."""
        return
