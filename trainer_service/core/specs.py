"""What a behaviour's agents sense and what they can do."""

import math
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Literal

from trainer_service.core.errors import ProtocolError

MAX_SENSORS = 1024
MAX_VALUES = 1 << 24
"""In one reading: a colour image of 2,364 pixels each way."""
MAX_ACTIONS = 1 << 20
"""Continuous actions and discrete choices together."""

ImageOrder = Literal["hwc", "chw"]
"""How the floats of an uncompressed image lie in Unity's message, whatever its shape says."""


@dataclass(frozen=True)
class ObservationSpec:
    """One sensor.

    Attributes:
        name: Unity's name for it. A policy does not depend on it, so equality ignores it.
        shape: Of one agent's reading: a vector, a buffer of (entities, features), or an image of
            (channels, height, width).
        is_goal: Whether Unity marks it as a goal signal.
        is_8_bit: Whether it is an image of bytes, in which 255 stands for 1.
    """

    name: str = field(compare=False)
    shape: tuple[int, ...]
    is_goal: bool = False
    is_8_bit: bool = False

    def __post_init__(self) -> None:
        rank = len(self.shape)
        if rank not in ((3,) if self.is_8_bit else (1, 2, 3)) or min(self.shape) < (rank > 1):
            raise ProtocolError(
                f"The sensor {self.name!r} has the shape {list(self.shape[:9])}, which is not that "
                f"of {'an image' if self.is_8_bit else 'a vector, a buffer or an image'}."
            )
        if math.prod(self.shape) > MAX_VALUES:
            raise ProtocolError(f"The sensor {self.name!r} has over {MAX_VALUES:,} values.")

    @property
    def nbytes(self) -> int:
        """The size of one reading."""
        return math.prod(self.shape) * (1 if self.is_8_bit else 4)

    @property
    def dtype(self) -> str:
        """The NumPy type of its readings."""
        return "u1" if self.is_8_bit else "<f4"

    def describe(self) -> str:
        """Put it into words, for a message."""
        return f"{list(self.shape)}{' 8-bit' * self.is_8_bit}{' goal' * self.is_goal}"


@dataclass(frozen=True)
class ActionSpec:
    """A behaviour's actions, of which either kind may be missing.

    Attributes:
        continuous_size: How many values in [-1, 1] an agent takes.
        branch_sizes: How many choices each discrete branch has.
    """

    continuous_size: int = 0
    branch_sizes: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        sizes = (self.continuous_size, *self.branch_sizes)
        if min(sizes) < 0 or max(sum(sizes), len(sizes)) > MAX_ACTIONS:
            raise ProtocolError(f"A behavior may have 0 to {MAX_ACTIONS:,} actions and choices.")

    @property
    def branches(self) -> int:
        """How many discrete branches there are."""
        return len(self.branch_sizes)

    @property
    def choices(self) -> int:
        """The width of an action mask."""
        return sum(self.branch_sizes)

    def describe(self) -> str:
        """Put them into words, for a message."""
        parts = [f"continuous actions [{self.continuous_size}]"] if self.continuous_size else []
        if self.branch_sizes:
            parts.append(f"discrete branches {list(self.branch_sizes)}")
        return ", ".join(parts) or "no actions"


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

    def __post_init__(self) -> None:
        if len(self.observations) > MAX_SENSORS:
            raise ProtocolError(f"The behavior {self.name!r} has over {MAX_SENSORS:,} sensors.")

    def describe(self) -> str:
        """Put the sensors and actions into words, for a message."""
        sensors = ", ".join(sensor.describe() for sensor in self.observations)
        return f"observations [{sensors}], {self.actions.describe()}"

    def differences(self, other: "BehaviorSpec") -> list[str]:
        """Spell out each way in which it is unlike another.

        Args:
            other: What it should have been.
        """
        found = []
        for index, (own, wanted) in enumerate(zip_longest(self.observations, other.observations)):
            if own != wanted:
                has, lacks = (sensor.describe() if sensor else "absent" for sensor in (own, wanted))
                found.append(f"sensor {index} ({(own or wanted).name!r}) is {has}, not {lacks}")
        if self.actions != other.actions:
            found.append(f"it has {self.actions.describe()}, not {other.actions.describe()}")
        return found
