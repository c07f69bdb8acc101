"""A gradient step in the form that can be recorded."""

from collections.abc import Callable, Mapping
from typing import Protocol

from torch import Tensor

Tensors = Mapping[str, Tensor]


class GradientStep(Protocol):
    """Changes its networks in place. It reads nothing from the device, and draws nothing random."""

    def __call__(self, tables: Tensors, hand: Tensors, /) -> Tensors:
        """Learn from one minibatch, and return scalars by TensorBoard tag.

        Args:
            tables: One object for a whole update. Their lengths change from one update to the next,
                so any that is not a scalar may only be indexed.
            hand: What differs between minibatches, such as their indices into the tables.
        """


class CapturedStep(GradientStep, Protocol):
    """A step that was recorded for one shape of hand."""

    def fits(self, tables: Tensors) -> bool:
        """Say whether it can take an update's tables, or must be recorded anew.

        Args:
            tables: With the keys that it was recorded with.
        """
        return True


CaptureBackend = Callable[[GradientStep, Tensors, Tensors, Callable[[], None]], CapturedStep]
"""Takes a step, example arguments and a way to undo running it, and gives a faster step."""
