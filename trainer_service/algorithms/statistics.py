"""Statistics of an update, as pure functions. They stay finite for finite inputs."""

import torch
from torch import Tensor

_MAX_LOG_RATIO = 20.0


def explained_variance(errors: Tensor, targets: Tensor) -> Tensor:
    """Return the share of the targets' variance that a critic explains, from -1 to 1.

    Args:
        errors: [N, S] The critic's estimates minus the targets.
        targets: [N, S] The signals are summed.
    """
    unexplained = errors.detach().sum(dim=1).var(correction=0)
    total = targets.detach().sum(dim=1).var(correction=0)
    return (1 - unexplained / total).nan_to_num().clamp(min=-1)


def approximate_kl(log_ratios: Tensor) -> Tensor:
    """Estimate KL(old, new) as the mean of r - 1 - log r, from log(new / old), [B, A]."""
    log_ratios = log_ratios.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return (log_ratios.expm1() - log_ratios).sum(dim=1).mean()


def clip_fraction(log_ratios: Tensor, epsilon: float) -> Tensor:
    """Return the share of the ratios that lie more than epsilon from 1."""
    return (log_ratios.expm1().abs() > epsilon).mean(dtype=torch.float32)
