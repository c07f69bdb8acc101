"""What one behaviour's learned parts are built with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer_service.compute.capture.capturer import RECORDERS, StepCapturer
from trainer_service.core.seeds import derive_seed
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.trajectories import Trajectories


@dataclass(frozen=True)
class Workshop:
    """All that they need besides their settings.

    Attributes:
        spec: The behaviour's sensors and actions.
        device: Where to compute.
        seed: Decides the weights and every random draw, alike on every device.
        demonstrations: Reads a `demo_path`. Continuous actions come as Unity applied them.
        captures: Whether gradient steps are recorded and replayed.
    """

    spec: BehaviorSpec
    device: torch.device
    seed: int
    demonstrations: Callable[[Path], Trajectories]
    captures: bool = False
    _generators: dict[str, np.random.Generator] = field(default_factory=dict, init=False)

    def rng(self, purpose: str) -> np.random.Generator:
        """Start a random sequence.

        Args:
            purpose: Each has its own, so that adding one part does not disturb the others.
        """
        self._generators[purpose] = np.random.default_rng(derive_seed(self.seed, purpose))
        return self._generators[purpose]

    def capture(self, state: Callable[[], Mapping[str, Tensor]]) -> StepCapturer:
        """Make what runs one kind of gradient step.

        Args:
            state: Gives all the tensors that the step may change.
        """
        recorder = RECORDERS.get(self.device.type) if self.captures else None
        return StepCapturer(recorder, state, self.spec.name)

    def random_state(self) -> dict[str, Any]:
        """Say where each sequence stands, as plain data."""
        return {purpose: rng.bit_generator.state for purpose, rng in self._generators.items()}

    def set_random_state(self, state: Mapping[str, Any]) -> None:
        """Move the sequences that have been started.

        Args:
            state: From `random_state`.
        """
        for purpose in state.keys() & self._generators:
            self._generators[purpose].bit_generator.state = state[purpose]
