"""What a behaviour had learned after its last sound update."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from trainer_service.compute.workshop import Workshop
from trainer_service.core.arrays import Array


class Snapshot(NamedTuple):
    """A copy on the host that never changes.

    Saves and exports read it, so they need not wait for an update, and work even if the device has
    failed. A bad update is rolled back to it.

    Attributes:
        version: How many updates the policy has had.
        tensors: The optimizer's state.
        random: Where each of its random sequences stands.
    """

    version: int
    tensors: Mapping[str, Array]
    random: Mapping[str, Any]

    @classmethod
    def take(cls, version: int, state: Mapping[str, Tensor], shop: Workshop) -> Self:
        """Copy an optimizer between two updates.

        Args:
            version: As the attribute.
            state: Its tensors.
            shop: What it was built with.
        """
        tensors = {name: t.detach().to("cpu", copy=True).numpy() for name, t in state.items()}
        return cls(version, tensors, shop.random_state())

    def first_not_finite(self) -> str | None:
        """Name a tensor that holds NaN or infinity, if any does."""
        return next((n for n, t in self.tensors.items() if not np.isfinite(t).all()), None)
