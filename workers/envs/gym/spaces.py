"""Gymnasium's spaces, as sensors and actions."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.simulation import Actions
from trainer_service.core.specs import ActionSpec, ObservationSpec

_Keys = tuple[str | int, ...]
_Simple = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


def _leaves(space: Space[Any], keys: _Keys = ()) -> Iterator[tuple[_Keys, Any]]:
    """Yield the simple spaces nested in `space`, each with the keys that lead to it."""
    if isinstance(space, spaces.Dict):
        for name, part in space.spaces.items():
            yield from _leaves(part, (*keys, name))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from _leaves(part, (*keys, index))
    elif isinstance(space, _Simple):
        yield keys, space
    else:
        raise CorralError(
            f"The space {space} cannot be trained. Box, Discrete, MultiDiscrete and MultiBinary "
            "can, alone or in a Dict or a Tuple."
        )


class Sensor:
    """One simple observation space. Non-images are flattened, and discrete values are one-hot."""

    def __init__(self, keys: _Keys, space: Space[Any]) -> None:
        self._keys = keys
        self._space = space
        shape = space.shape or ()
        is_8_bit = len(shape) >= 2 and space.dtype == np.uint8 and _spans(space, 255)
        self._is_image = is_8_bit or (len(shape) >= 3 and _spans(space, 1))
        self._has_channels_last = len(shape) >= 3 and shape[-1] <= shape[-3]
        if self._is_image:  # Stacked frames fold into the channels, oldest first.
            height, width = shape[-3:-1] if self._has_channels_last else shape[-2:]
            channels = math.prod(shape) // (height * width)
            shape = (channels, height, width)
        else:
            shape = (spaces.flatdim(space),)
        name = ".".join(map(str, keys)) or "observation"
        self.spec = ObservationSpec(name, shape, is_8_bit=is_8_bit)

    def read(self, observations: Sequence[Any]) -> Array:
        """Extract this sensor's readings, [R, *shape], from R whole observations."""
        for key in self._keys:
            observations = [observation[key] for observation in observations]
        if not isinstance(self._space, spaces.Box):
            observations = [spaces.flatten(self._space, each) for each in observations]
        readings = np.array(observations, self.spec.dtype)
        if self._is_image and self._has_channels_last:
            readings = np.moveaxis(readings, -1, -3).copy()
        return readings.reshape(len(readings), *self.spec.shape)


def sensors_of(space: Space[Any]) -> list[Sensor]:
    """Make a sensor for each simple space in an observation space."""
    return [Sensor(keys, leaf) for keys, leaf in _leaves(space)]


def _spans(space: Space[Any], high: int) -> bool:
    """Return whether a space is a Box whose values run from 0 to `high`."""
    if not isinstance(space, spaces.Box):
        return False
    return bool(space.low.min() == 0 and space.high.max() == high)


class Actuator:
    """An action space. A Box takes continuous actions, and other spaces take discrete branches."""

    def __init__(self, space: Space[Any]) -> None:
        """Derive the action spec.

        Raises:
            CorralError: A Box has no finite bounds to scale actions to.
        """
        self._space = space
        continuous_size = 0
        branch_sizes = []
        for _, leaf in _leaves(space):
            if not isinstance(leaf, spaces.Box):
                branch_sizes += _choices(leaf).flatten().tolist()
            elif leaf.is_bounded():
                continuous_size += math.prod(leaf.shape)
            else:
                raise CorralError(f"The action space {leaf} needs finite bounds.")
        self.spec = ActionSpec(continuous_size, tuple(branch_sizes))

    def batch(self, actions: Actions) -> Any:
        """Build R agents' actions, as a vector environment takes them."""
        return _assemble(self._space, iter(actions.continuous.T), iter(actions.discrete.T))

    def by_agent(self, actions: Actions) -> list[Any]:
        """Build each agent's action, as a single environment takes it."""
        return _unbatch(self._space, self.batch(actions))


def _choices(space: Space[Any]) -> Array:
    if isinstance(space, spaces.Discrete):
        return np.array(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec
    return np.full(space.shape or (), 2)  # MultiBinary


def _assemble(space: Any, continuous: Iterator[Array], discrete: Iterator[Array]) -> Any:
    """Build a space's batch of actions, consuming columns, [R] each, in the order of `_leaves`."""
    if isinstance(space, spaces.Dict):
        return {name: _assemble(part, continuous, discrete) for name, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_assemble(part, continuous, discrete) for part in space.spaces)
    if isinstance(space, spaces.Box):
        fraction = (_take_columns(continuous, space.shape, float) + 1) / 2
        values = space.low * (1 - fraction) + space.high * fraction
        values = values.clip(space.low, space.high)
        if not np.issubdtype(space.dtype, np.floating):
            values = values.round()
    else:
        first_choice = getattr(space, "start", 0)  # MultiBinary has no `start`.
        values = _take_columns(discrete, space.shape, int) + first_choice
    return np.ascontiguousarray(values, space.dtype)


def _take_columns(columns: Iterator[Array], shape: tuple[int, ...], dtype: type) -> Array:
    """Consume enough columns, [R] each, to return [R, *shape]."""
    taken = list(islice(columns, math.prod(shape)))
    return np.array(taken, dtype).T.reshape(-1, *shape)


def _unbatch(space: Any, batch: Any) -> list[Any]:
    if isinstance(space, spaces.Dict):
        parts = map(_unbatch, space.spaces.values(), batch.values())
        return [dict(zip(batch, row, strict=True)) for row in zip(*parts, strict=True)]
    if isinstance(space, spaces.Tuple):
        return list(zip(*map(_unbatch, space.spaces, batch), strict=True))
    if isinstance(space, spaces.Discrete):
        return list(batch.tolist())
    return [np.asarray(action) for action in batch]
