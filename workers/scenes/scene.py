"""The interface of a built-in scene."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from trainer_service.core.arrays import Array, Bools, Ints
from trainer_service.core.protocol import PlayerStat, Sampler
from trainer_service.core.simulation import Actions
from trainer_service.core.specs import BehaviorSpec


class EnvParameters:
    """Environment parameters as in Unity: each parameter is sampled again whenever it is read."""

    def __init__(self) -> None:
        self._samplers: dict[str, tuple[Sampler, np.random.Generator]] = {}

    def update(self, samplers: Mapping[str, Sampler]) -> None:
        """Set samplers by name, which restarts their random sequences."""
        for name, sampler in samplers.items():
            self._samplers[name] = sampler, np.random.default_rng(sampler.seed)

    def sample(self, name: str, default: float, count: int) -> Array:
        """Return `count` samples of a parameter, or `default` if the configuration lacks it."""
        if name not in self._samplers:
            return np.full(count, default)
        sampler, rng = self._samplers[name]
        if sampler.kind == "constant":
            return np.full(count, sampler.values[0])
        if sampler.kind == "gaussian":
            return rng.normal(sampler.values[0], sampler.values[1], count)
        lows = np.array(sampler.values[::2])
        highs = np.array(sampler.values[1::2])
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
    """Row r is on team `r % teams`."""
    group_size: ClassVar[int] = 0
    """Consecutive rows form groups. A member that ends is inactive until its group has ended."""
    names: ClassVar[tuple[str, ...]] = ()
    """The Behavior Name of each team. By default, every team has the name in `spec`."""

    def __init__(self, agents: int, rng: np.random.Generator, parameters: EnvParameters) -> None:
        """Make a scene of `agents` agents. The simulation then calls `restart` for all.

        `rng` must be the only source of randomness besides `parameters`, which may change at any
        time.
        """
        self.agents = agents
        self.rng = rng
        self.parameters = parameters
        self.stats: list[PlayerStat] = []
        """Whatever is appended goes to the trainer, as with Unity's StatsRecorder."""
        self.is_present = np.ones(agents, bool)
        """False for an inactive group member, whose actions are zeros and results ignored."""
        self.group_reward = np.zeros(agents)
        """Each agent's group reward for the last step, which `advance` sets."""
        self.allocate()

    def allocate(self) -> None:
        """Create the arrays that hold the scene's state."""
        return

    @abstractmethod
    def restart(self, agents: Ints) -> None:
        """Begin new episodes for the given rows."""

    @abstractmethod
    def observe(self) -> tuple[Array, ...]:
        """Return each sensor's readings."""

    @abstractmethod
    def advance(self, actions: Actions) -> tuple[Array, Bools]:
        """Simulate one step, and return each agent's reward and whether its episode terminated."""

    def action_mask(self) -> Bools:
        """Return which choices each agent is allowed, [R, C], with the branches concatenated."""
        return np.ones((self.agents, self.spec.actions.choices), bool)
