"""Letting PPO's continuous actions find their level of noise quickly, without losing it all."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from trainer_service.core.specs import CONTINUOUS_RAW_LIMIT

# Under Adam, a parameter moves by at most the learning rate at each step. The mean has many
# parameters and the noise only one, so the noise would take most of a short run to halve.
_SPEED_UP = 3.0


def lowest_log_std(log_std: Tensor, floor: float) -> Tensor:
    """Return the bound for one update, [1, K]. Noise that is already below the floor stays there.

    Args:
        floor: A standard deviation, where Unity's actions run from -1 to 1.
    """
    return log_std.detach().clamp(max=math.log(CONTINUOUS_RAW_LIMIT * floor))


@contextmanager
def adapting_noise(log_std: Tensor, lowest: Tensor) -> Iterator[None]:
    """Enlarge and bound the change that the optimizer's step in this block makes to the noise."""
    before = log_std.detach().clone()
    yield
    with torch.no_grad():
        log_std.copy_(torch.maximum(before.lerp(log_std, _SPEED_UP), lowest))
