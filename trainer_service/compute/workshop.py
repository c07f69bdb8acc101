"""The context in which one behaviour's optimizer and reward signals are built."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer_service.compute.capture.capturer import StepCapturer, make_backend
from trainer_service.core.seeds import derive_seed
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.trajectories import Trajectories
from trainer_service.policy.layers import seeded
from trainer_service.policy.policy import Policy


@dataclass(frozen=True)
class Workshop:
    """Everything that an optimizer or a reward signal needs besides its settings.

    Attributes:
        seed: Determines the initial weights and all random numbers, the same on every device.
        demonstrations: Loads a `demo_path`, with continuous actions as Unity applied them.
        captures: Whether gradient steps are captured, instead of running eagerly.
        teacher: Loads the policy in a checkpoint, which must have the same sensors and actions.
    """

    spec: BehaviorSpec
    device: torch.device
    seed: int
    demonstrations: Callable[[Path], Trajectories]
    captures: bool = False
    teacher: Callable[[Path], Policy] | None = None
    _generators: dict[str, np.random.Generator] = field(default_factory=dict, init=False)
    _capturers: list[StepCapturer] = field(default_factory=list, init=False)

    def rng(self, purpose: str) -> np.random.Generator:
        """Create a seeded generator, whose state is saved in checkpoints.

        Each purpose has its own seed, so that adding a component does not disturb the others.
        """
        self._generators[purpose] = np.random.default_rng(derive_seed(self.seed, purpose))
        return self._generators[purpose]

    def seeded(self) -> AbstractContextManager[None]:
        """Return a context in which new networks get their initial weights from `seed`."""
        return seeded(self.seed)

    def step_capturer(self, state: Callable[[], Mapping[str, Tensor]]) -> StepCapturer:
        """Create a capturer for gradient steps that change only the tensors in `state()`."""
        backend = make_backend(self.device) if self.captures else None
        self._capturers.append(StepCapturer(backend, state, self.spec.name))
        return self._capturers[-1]

    def stop_capturing(self) -> None:
        """Free the memory of all captured steps, and run eagerly from now on."""
        for capturer in self._capturers:
            capturer.stop()

    def random_state(self) -> dict[str, Any]:
        """Return each generator's state as plain data, by purpose."""
        return {purpose: rng.bit_generator.state for purpose, rng in self._generators.items()}

    def set_random_state(self, state: Mapping[str, Any]) -> None:
        """Restore the generators that exist from the result of `random_state`."""
        for purpose in state.keys() & self._generators:
            self._generators[purpose].bit_generator.state = state[purpose]
