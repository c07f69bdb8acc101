"""The interface of a practice task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from trainer_service.core.arrays import Array, Bools, Ints
from trainer_service.core.protocol import PlayerStat, Sampler
from trainer_service.core.simulation import Actions
from trainer_service.core.specs import BehaviorSpec


class Parameters:
    """Environment parameters as Unity keeps them: each is drawn anew whenever it is read."""

    def __init__(self) -> None:
        """Start with none set."""
        self._samplers: dict[str, tuple[Sampler, np.random.Generator]] = {}

    def update(self, samplers: Mapping[str, Sampler]) -> None:
        """Set some, which restarts their random sequences.

        Args:
            samplers: By name.
        """
        self._samplers |= {key: (s, np.random.default_rng(s.seed)) for key, s in samplers.items()}

    def draw(self, name: str, default: float, count: int) -> Array:
        """Read a parameter several times, [count].

        Args:
            name: As under `environment_parameters`.
            default: Its value when the configuration has none.
            count: How many times.
        """
        if name not in self._samplers:
            return np.full(count, default)
        sampler, rng = self._samplers[name]
        if sampler.kind == "constant":
            return np.full(count, sampler.values[0])
        if sampler.kind == "gaussian":
            return rng.normal(sampler.values[0], sampler.values[1], count)
        lows, highs = np.array(sampler.values[::2]), np.array(sampler.values[1::2])
        widths = np.maximum(highs - lows, 1e-12)
        interval = rng.choice(len(lows), count, p=widths / widths.sum())
        return rng.uniform(lows[interval], highs[interval])


class Scene(ABC):
    """A task for agents of one kind, all stepped at once. Arrays have a row for each agent."""

    spec: ClassVar[BehaviorSpec]
    agents_per_area: ClassVar[int]
    max_episode_steps: ClassVar[int]
    target: ClassVar[float]
    """The mean return at which the task counts as solved, or with two teams the ELO."""
    teams: ClassVar[int] = 1
    """Row r is on team r modulo this."""
    group_size: ClassVar[int] = 0
    """Consecutive rows form groups. A member whose episode ends sits out until all have."""
    names: ClassVar[tuple[str, ...]] = ()
    """The Behavior Name of each team, if not that of `spec`."""

    def __init__(self, agents: int, rng: np.random.Generator, parameters: Parameters) -> None:
        """Make room for the agents, all of which are then restarted.

        Args:
            agents: How many there are.
            rng: The only source of randomness besides the parameters.
            parameters: They may change at any time.
        """
        self.agents, self.rng, self.parameters = agents, rng, parameters
        self.stats: list[PlayerStat] = []
        """Whatever is appended goes to the trainer, as with Unity's StatsRecorder."""
        self.is_present = np.ones(agents, bool)
        """False while an agent sits out. Its actions are zeros, and its results are ignored."""
        self.group_reward = np.zeros(agents)
        """For `advance` to set: what each agent's group has just earned."""

    @abstractmethod
    def restart(self, agents: Ints) -> None:
        """Begin new episodes.

        Args:
            agents: The rows whose episodes begin.
        """

    @abstractmethod
    def observe(self) -> tuple[Array, ...]:
        """Return each sensor's readings."""

    @abstractmethod
    def advance(self, actions: Actions) -> tuple[Array, Bools]:
        """Simulate one step.

        Args:
            actions: One for each agent.

        Returns:
            Each agent's reward, and whether its episode has ended.
        """

    def action_mask(self) -> Bools:
        """Say which choices each agent is allowed, with the branches joined."""
        return np.ones((self.agents, self.spec.actions.choices), bool)
