"""The observation and action spaces of a behaviour."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from trainer_service.core.errors import ProtocolError
from trainer_service.core.unity_package import UnityPackage

MAX_SENSORS = 1024
MAX_VALUES = 1 << 24
"""The limit for one observation, which allows a colour image of 2,364 x 2,364 pixels."""
MAX_ACTIONS = 1 << 20
"""The limit for continuous actions and discrete choices together."""
CONTINUOUS_RAW_LIMIT = 3.0
"""PPO's raw continuous actions are clipped to this magnitude, which Unity receives as 1."""


@dataclass(frozen=True)
class ObservationSpec:
    """The shape and type of one sensor's observations.

    Attributes:
        name: The sensor's name in Unity. A policy does not depend on it, so equality ignores it.
        shape: One agent's observation: a vector, a buffer of (entities, features), or an image of
            (channels, height, width).
        is_goal: Unity marks the sensor as a goal signal.
        is_8_bit: The observation is an image of bytes, in which 255 stands for 1.
        is_table: The observation is a plain array of two or three dimensions, neither a buffer nor
            an image. The data layout is the same either way, so equality ignores this field.
    """

    name: str = field(compare=False)
    shape: tuple[int, ...]
    is_goal: bool = False
    is_8_bit: bool = False
    is_table: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        rank = len(self.shape)
        allowed_ranks = (3,) if self.is_8_bit else (1, 2, 3)
        shortest_axis = 0 if rank == 1 else 1  # Only a vector may be empty.
        if rank not in allowed_ranks or min(self.shape) < shortest_axis:
            expected = "an image" if self.is_8_bit else "a vector, a buffer or an image"
            raise ProtocolError(
                f"The sensor {self.name!r} has the shape {list(self.shape[:9])}, which is not that "
                f"of {expected}."
            )
        if self.size > MAX_VALUES:
            raise ProtocolError(f"The sensor {self.name!r} has over {MAX_VALUES:,} values.")

    @property
    def is_flat(self) -> bool:
        """Whether networks read the sensor as a vector. Tables are flattened."""
        return len(self.shape) == 1 or self.is_table

    @property
    def is_buffer(self) -> bool:
        """Whether the observation's rows are an unordered set of entities."""
        return len(self.shape) == 2 and not self.is_table

    @property
    def is_image(self) -> bool:
        """Whether the sensor is a camera or a grid."""
        return len(self.shape) == 3 and not self.is_table

    @property
    def size(self) -> int:
        """The number of values in one observation."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * (1 if self.is_8_bit else 4)

    @property
    def dtype(self) -> str:
        return "u1" if self.is_8_bit else "<f4"

    def describe(self) -> str:
        """Format the shape and traits for a message."""
        words = [str(list(self.shape))]
        if self.is_8_bit:
            words.append("8-bit")
        if self.is_table:
            words.append("table")
        if self.is_goal:
            words.append("goal")
        return " ".join(words)


@dataclass(frozen=True)
class ActionSpec:
    """A behaviour's action space: continuous, discrete or both.

    Attributes:
        continuous_size: The number of continuous actions, each in [-1, 1].
        branch_sizes: The number of choices in each discrete branch.
    """

    continuous_size: int = 0
    branch_sizes: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        sizes = (self.continuous_size, *self.branch_sizes)
        if min(sizes) < 0 or max(sum(sizes), len(sizes)) > MAX_ACTIONS:
            raise ProtocolError(f"A behavior may have 0 to {MAX_ACTIONS:,} actions and choices.")

    @property
    def branches(self) -> int:
        """The number of discrete branches."""
        return len(self.branch_sizes)

    @property
    def choice_places(self) -> list[tuple[int, int]]:
        """The branch of each discrete choice, and the choice's number within it."""
        sizes = enumerate(self.branch_sizes)
        return [(branch, choice) for branch, size in sizes for choice in range(size)]

    @property
    def choices(self) -> int:
        """The number of choices over all branches, which is the width of an action mask."""
        return sum(self.branch_sizes)

    def describe(self) -> str:
        """Format the action space for a message."""
        parts = []
        if self.continuous_size:
            parts.append(f"continuous actions [{self.continuous_size}]")
        if self.branch_sizes:
            parts.append(f"discrete branches {list(self.branch_sizes)}")
        return ", ".join(parts) or "no actions"


@dataclass(frozen=True)
class BehaviorSpec:
    """The observation and action spaces of the agents that share one policy.

    Attributes:
        name: The Behavior Name in Unity, without a team.
        observations: The sensors in Unity's order, which is also the order of the ONNX inputs.
        package: The Unity package of the player that announced the behaviour. Players of several
            versions may share a policy, so equality ignores this field.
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
        """Whether any sensor is an uncompressed image of several channels."""
        return any(
            len(sensor.shape) == 3 and sensor.shape[0] > 1 and not sensor.is_8_bit
            for sensor in self.observations
        )

    @property
    def depends_on_engine(self) -> bool:
        """Whether Barracuda and Sentis need different models for this behaviour."""
        return any(len(sensor.shape) == 2 or sensor.size == 0 for sensor in self.observations)

    @property
    def sensor_names(self) -> list[str]:
        return [sensor.name for sensor in self.observations]

    def check_sensor_order(self, names: Sequence[str], source: object) -> None:
        """Check that no sensor has moved. Unity sorts sensors by name, so a rename can move one.

        Args:
            names: The sensors that a model was trained on, or that a recording holds.
            source: The model's or recording's file, for the message.

        Raises:
            ProtocolError: A sensor's index differs from its index in `names`.
        """
        current = self.sensor_names
        if len(current) != len(names):
            return
        for index, name in enumerate(names):
            is_unique_in_both = current.count(name) == 1 and names.count(name) == 1
            if name and is_unique_in_both and current[index] != name:
                raise ProtocolError(
                    f"The sensors of {self.name!r} are {current} in the scene, but {list(names)} "
                    f"in {source}, so their inputs would be swapped. Unity sorts sensors by name: "
                    "rename them so that they sort as before."
                )

    def reorders_images_of(self, earlier: "BehaviorSpec") -> bool:
        """Return whether a policy trained under the spec `earlier` now gets reordered pixels.

        Such a policy learned from scrambled images, and has to relearn them.
        """
        return self.depends_on_image_order and self.package.reorders_images_of(earlier.package)

    def describe(self) -> str:
        """Format the sensors and actions for a message."""
        sensors = ", ".join(sensor.describe() for sensor in self.observations)
        return f"observations [{sensors}], {self.actions.describe()}"

    def differences(self, other: "BehaviorSpec") -> list[str]:
        """Return a phrase for each difference from the expected spec, `other`."""
        phrases = []
        pairs = zip_longest(self.observations, other.observations)
        for index, (actual, expected) in enumerate(pairs):
            if actual != expected:
                name = (actual or expected).name
                found = actual.describe() if actual else "absent"
                needed = expected.describe() if expected else "absent"
                phrases.append(f"sensor {index} ({name!r}) is {found}, not {needed}")
        if self.actions != other.actions:
            phrases.append(f"it has {self.actions.describe()}, not {other.actions.describe()}")
        return phrases
