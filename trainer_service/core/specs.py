"""What a behaviour's agents sense and what they can do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from trainer_service.core.errors import ProtocolError
from trainer_service.core.unity_package import UnityPackage

SENSOR_NAMES_KEY = "sensor_names"
"""The entry of an exported model's metadata that lists them, in JSON."""

MAX_SENSORS = 1024
MAX_VALUES = 1 << 24
"""In one reading: a colour image of 2,364 pixels each way."""
MAX_ACTIONS = 1 << 20
"""Continuous actions and discrete choices together."""


@dataclass(frozen=True)
class ObservationSpec:
    """One sensor.

    Attributes:
        name: Unity's name for it. A policy does not depend on it, so equality ignores it.
        shape: Of one agent's reading: a vector, a buffer of (entities, features), or an image of
            (channels, height, width).
        is_goal: Whether Unity marks it as a goal signal.
        is_8_bit: Whether it is an image of bytes, in which 255 stands for 1.
        is_table: Whether it is a plain array of two or three dimensions, neither a buffer nor an
            image. Its readings are laid out as theirs are, so equality ignores this.
    """

    name: str = field(compare=False)
    shape: tuple[int, ...]
    is_goal: bool = False
    is_8_bit: bool = False
    is_table: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        rank = len(self.shape)
        if rank not in ((3,) if self.is_8_bit else (1, 2, 3)) or min(self.shape) < (rank > 1):
            raise ProtocolError(
                f"The sensor {self.name!r} has the shape {list(self.shape[:9])}, which is not that "
                f"of {'an image' if self.is_8_bit else 'a vector, a buffer or an image'}."
            )
        if self.size > MAX_VALUES:
            raise ProtocolError(f"The sensor {self.name!r} has over {MAX_VALUES:,} values.")

    @property
    def is_flat(self) -> bool:
        """Whether networks read it as a vector, which they do with a table too."""
        return len(self.shape) == 1 or self.is_table

    @property
    def is_buffer(self) -> bool:
        """Whether its rows are entities, in no particular order."""
        return len(self.shape) == 2 and not self.is_table

    @property
    def is_image(self) -> bool:
        """Whether it is a camera or a grid."""
        return len(self.shape) == 3 and not self.is_table

    @property
    def size(self) -> int:
        """How many values one reading has."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of one reading."""
        return self.size * (1 if self.is_8_bit else 4)

    @property
    def dtype(self) -> str:
        """The NumPy type of its readings."""
        return "u1" if self.is_8_bit else "<f4"

    def describe(self) -> str:
        """Put it into words, for a message."""
        traits = " 8-bit" * self.is_8_bit + " table" * self.is_table + " goal" * self.is_goal
        return f"{list(self.shape)}{traits}"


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
        package: Of the player that described it. Players of several versions may share a policy.
    """

    name: str
    observations: tuple[ObservationSpec, ...]
    actions: ActionSpec
    package: UnityPackage = field(default=UnityPackage(), compare=False)

    def __post_init__(self) -> None:
        if len(self.observations) > MAX_SENSORS:
            raise ProtocolError(f"The behavior {self.name!r} has over {MAX_SENSORS:,} sensors.")

    @property
    def depends_on_image_order(self) -> bool:
        """Whether it has an uncompressed image of several channels."""
        return any(
            len(s.shape) == 3 and s.shape[0] > 1 and not s.is_8_bit for s in self.observations
        )

    @property
    def depends_on_engine(self) -> bool:
        """Whether Barracuda and Sentis need different models for it."""
        return any(len(sensor.shape) == 2 or sensor.size == 0 for sensor in self.observations)

    @property
    def sensor_names(self) -> list[str]:
        """In the order of the observations."""
        return [sensor.name for sensor in self.observations]

    def check_sensor_order(self, names: Sequence[str], source: object) -> None:
        """Make sure that no sensor has changed places. Unity sorts them by name, so a rename can.

        Args:
            names: Of the sensors that a model was trained on, or that a recording holds.
            source: That file, for the message.

        Raises:
            ProtocolError: A name stands at another index than it did.
        """
        own = self.sensor_names
        has_moved = (
            name and own.count(name) == names.count(name) == 1 and own[index] != name
            for index, name in enumerate(names)
        )
        if len(own) == len(names) and any(has_moved):
            raise ProtocolError(
                f"The sensors of {self.name!r} are {own} in the scene, but {list(names)} in "
                f"{source}, so their inputs would be swapped. Unity sorts sensors by name: rename "
                "them so that they sort as before."
            )

    def reorders_images_of(self, earlier: "BehaviorSpec") -> bool:
        """Say whether a policy has to relearn its images, because it learned them scrambled.

        Args:
            earlier: From the policy's checkpoint.
        """
        return self.depends_on_image_order and self.package.reorders_images_of(earlier.package)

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
