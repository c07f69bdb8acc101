"""A gradient step with its typed arguments flattened to lists of tensors, as the backends need.

A flat step takes two lists. `data` is one list object for a whole update. `inputs` holds what
differs between minibatches, and always has the shapes that the step was captured with.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any, Protocol

import torch
from torch import Tensor

FlatStep = Callable[[Sequence[Tensor], Sequence[Tensor]], Mapping[str, Tensor]]


class DynamicShapeError(Exception):
    """A step cannot be captured, since the shapes of its tensors depend on its data."""


class CapturedStep(Protocol):
    """A flat step that was captured for one shape of minibatch."""

    def __call__(self, data: Sequence[Tensor], inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        """Take one gradient step, and return scalars by TensorBoard tag."""

    def fits(self, data: Sequence[Tensor]) -> bool:
        """Return False if an update's data is too large, so that a new capture is needed."""
        return True


CaptureBackend = Callable[
    [FlatStep, Sequence[Tensor], Sequence[Tensor], Callable[[], None]], CapturedStep
]
"""Takes a step, example `data` and `inputs`, and a function that undoes the runs that it makes."""


def flatten(values: Iterable[Any]) -> list[Tensor]:
    """List the tensors in nested tuples, dictionaries and dataclasses, depth first."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, tuple):
            tensors += flatten(value)
        elif isinstance(value, dict):
            tensors += flatten(value.values())
        elif hasattr(value, "__dataclass_fields__"):
            tensors += flatten(vars(value).values())
    return tensors


def unflatten(template: Any, tensors: Iterator[Tensor]) -> Any:
    """Copy a nested structure, replacing its tensors in the order of `flatten`."""
    if isinstance(template, Tensor):
        return next(tensors)
    if template is None or isinstance(template, int):
        return template
    if isinstance(template, tuple):
        items = [unflatten(item, tensors) for item in template]
        return type(template)(*items) if hasattr(template, "_fields") else tuple(items)
    if isinstance(template, dict):
        return {key: unflatten(item, tensors) for key, item in template.items()}
    if hasattr(template, "__dataclass_fields__"):
        return type(template)(**unflatten(vars(template), tensors))
    raise TypeError(f"a captured step cannot take a {type(template).__name__}")


def as_flat_step(step: Callable[..., Mapping[str, Tensor]], examples: tuple[Any, ...]) -> FlatStep:
    """Wrap a step so that it rebuilds its arguments, structured like `examples`, from two lists."""
    template = unflatten(examples, repeat(torch.empty(0)))  # so that the examples can be freed
    return lambda data, inputs: step(*unflatten(template, chain(data, inputs)))
