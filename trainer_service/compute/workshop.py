"""What one behaviour's learned parts are built with."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from trainer_service.core.seeds import derive_seed
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.trajectories import Trajectories


class Workshop(NamedTuple):
    """All that they need besides their settings.

    Attributes:
        spec: The behaviour's sensors and actions.
        device: Where to compute.
        seed: Decides the weights and every random draw, alike on every device.
        demonstrations: Reads a `demo_path`. Continuous actions come as Unity applied them.
    """

    spec: BehaviorSpec
    device: torch.device
    seed: int
    demonstrations: Callable[[Path], Trajectories]

    def rng(self, purpose: str) -> np.random.Generator:
        """Start a random sequence.

        Args:
            purpose: Each has its own, so that adding one part does not disturb the others.
        """
        return np.random.default_rng(derive_seed(self.seed, purpose))
