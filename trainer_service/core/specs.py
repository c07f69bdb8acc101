"""What a behaviour's agents sense and what they can do."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ObservationSpec:
    """One sensor.

    Attributes:
        name: Unity's name for it. A policy does not depend on it, so equality ignores it.
        shape: The shape of one agent's reading.
        is_goal: Whether Unity marks it as a goal signal.
    """

    name: str = field(compare=False)
    shape: tuple[int, ...]
    is_goal: bool = False


@dataclass(frozen=True)
class ActionSpec:
    """A behaviour's actions, of which either kind may be missing.

    Attributes:
        continuous_size: How many values in [-1, 1] an agent takes.
        branch_sizes: How many choices each discrete branch has.
    """

    continuous_size: int = 0
    branch_sizes: tuple[int, ...] = ()

    @property
    def branches(self) -> int:
        """How many discrete branches there are."""
        return len(self.branch_sizes)

    @property
    def choices(self) -> int:
        """The width of an action mask."""
        return sum(self.branch_sizes)


@dataclass(frozen=True)
class BehaviorSpec:
    """The agents that share one policy.

    Attributes:
        name: The Behavior Name in Unity, without a team.
        observations: The sensors in Unity's order, which is also that of the ONNX inputs.
        actions: What an agent can do.
    """

    name: str
    observations: tuple[ObservationSpec, ...]
    actions: ActionSpec

    def describe(self) -> str:
        """Put the sensors and actions into words, for a message."""
        shapes = [list(sensor.shape) for sensor in self.observations]
        parts = [f"observations {shapes}"]
        if self.actions.continuous_size:
            parts.append(f"continuous actions [{self.actions.continuous_size}]")
        if self.actions.branch_sizes:
            parts.append(f"discrete branches {list(self.actions.branch_sizes)}")
        return ", ".join(parts)
