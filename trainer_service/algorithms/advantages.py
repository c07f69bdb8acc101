"""Advantage estimation, as pure functions. None of them makes the host wait for the device."""

import torch
from torch import Tensor


def generalized_advantages(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    is_last: Tensor,
    *,
    gamma: float,
    lambd: float,
) -> Tensor:
    """Compute GAE (arXiv 1506.02438, equation 16) for trajectories laid end to end, [N].

    Within a trajectory A[t] = δ[t] + gamma·lambd·A[t+1], where δ[t] = r[t] + gamma·V[t+1] - V[t].

    Args:
        reward: [N] The reward that followed each step's action.
        value: [N] The value of each step's observation.
        next_value: [N] The value of the next observation, or 0 where no more reward can come.
        is_last: [N] Whether the step ends its trajectory.
        gamma: The discount.
        lambd: From 0, which trusts the critic, to 1, which trusts the rewards.
    """
    return discounted_sums(reward + gamma * next_value - value, is_last, gamma * lambd)


def discounted_sums(terms: Tensor, is_last: Tensor, discount: float, longest: int = 0) -> Tensor:
    """Sum the terms, [N], from each step to the end of its trajectory.

    Args:
        longest: The most steps in a trajectory, if known. It saves passes.
    """
    sums = terms.clone()
    decay = discount * ~is_last
    # A parallel scan. After each pass, sums[t] has twice as many terms as before, and decay[t] is
    # the weight of the first term that it still lacks.
    span = 1
    while span < min(longest or len(sums), len(sums)):
        sums[:-span].add_(decay[:-span] * sums[span:])
        decay[:-span] = decay[:-span] * decay[span:]
        span *= 2
    return sums


def standardized(values: Tensor) -> Tensor:
    """Shift and scale all elements together to mean 0 and standard deviation 1."""
    std, mean = torch.std_mean(values, correction=0)
    return (values - mean) / (std + 1e-10)
