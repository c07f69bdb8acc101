"""Letting PPO's continuous actions find their level of noise quickly, without losing it all."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from trainer_service.core.specs import CONTINUOUS_RAW_LIMIT
from trainer_service.policy.policy import Policy

# Under Adam, a parameter moves by at most the learning rate at each step. The mean has many
# parameters and the noise only one, so the noise would take most of a short run to halve.
_SPEED_UP = 3.0
_LOG_STD = "heads.continuous.log_std"


def lowest_log_std(policy: Policy, floor: float) -> Tensor | None:
    """Return the bound for one update, [1, K]. Noise that is already below the floor stays there.

    Args:
        floor: A standard deviation, where Unity's actions run from -1 to 1. 0 gives no bound.
    """
    if not (floor and policy.spec.actions.continuous_size):
        return None
    return policy.get_parameter(_LOG_STD).detach().clamp(max=math.log(CONTINUOUS_RAW_LIMIT * floor))


@contextmanager
def adapting_noise(policy: Policy, lowest: Tensor | None) -> Iterator[None]:
    """Given a bound, enlarge and bound the change that this block's step makes to the noise."""
    if lowest is None:
        yield
        return
    log_std = policy.get_parameter(_LOG_STD)
    before = log_std.detach().clone()
    yield
    with torch.no_grad():
        log_std.copy_(torch.maximum(before.lerp(log_std, _SPEED_UP), lowest))
