"""The equations of PPO, as pure functions. None of them makes the host wait for the device."""

import torch
from torch import Tensor

_CLEAR_IMPROVEMENT = 3.0  # standard errors


def generalized_advantages(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    is_last: Tensor,
    *,
    gamma: float,
    lambd: float,
) -> Tensor:
    """Estimate advantages (arXiv 1506.02438, equation 16) for trajectories laid end to end.

    Within a trajectory A[t] = δ[t] + gamma·lambd·A[t+1], where δ[t] = r[t] + gamma·V[t+1] - V[t].

    Args:
        reward: [N] What followed each step's action.
        value: [N] Of each step's observation.
        next_value: [N] Of the observation that followed; 0 where no more reward can come.
        is_last: [N] Whether the step ends its trajectory.
        gamma: The discount.
        lambd: From 0, which trusts the critic, to 1, which trusts the rewards.
    """
    advantage = reward + gamma * next_value - value
    decay = gamma * lambd * ~is_last
    # A parallel scan. After each pass, advantage[t] sums twice as many δ as before, and decay[t] is
    # the weight of the first δ that it still lacks.
    span = 1
    while span < len(advantage):
        advantage[:-span] += decay[:-span] * advantage[span:]
        decay[:-span] = decay[:-span] * decay[span:]
        span *= 2
    return advantage


def standardized(values: Tensor) -> Tensor:
    """Shift and scale to mean 0 and deviation 1.

    Args:
        values: Of any shape.
    """
    std, mean = torch.std_mean(values, correction=0)
    return (values - mean) / (std + 1e-10)


def lag_weights(proximal_log_probs: Tensor, behavior_log_probs: Tensor, *, cap: float) -> Tensor:
    """Correct for actions that an older policy chose, [B, A].

    Args:
        proximal_log_probs: [B, A] Under the policy as this update found it.
        behavior_log_probs: [B, A] Under the policy that acted.
        cap: The greatest weight, which keeps a few stale steps from dominating.
    """
    return (proximal_log_probs - behavior_log_probs).exp().clamp(max=cap)


def max_gains(advantage: Tensor, weights: Tensor, is_initial: Tensor, *, epsilon: float) -> Tensor:
    """Find where each term of PPO's objective is clipped, [N, A].

    The decoupled objective (arXiv 2110.00641) lets every update move a probability by epsilon. But
    a stale step does not show what the updates since it have done, so near an optimum the policy
    overshoots, and now and then collapses. So the ratio to the policy that acted is clipped too,
    unless these steps, which those updates never saw, show clearly that they were an improvement.

    Args:
        advantage: [N, 1] Standardised, for all of an update's steps.
        weights: [N, A] From `lag_weights`.
        is_initial: [N, 1] Whether the untrained policy acted. Its normaliser had seen nothing, so
            staying near that policy would teach the network to imitate saturated inputs.
        epsilon: How far a ratio may leave 1 and still gain from it.
    """
    # Each step's estimate of how much better the proximal policy is than the one that acted.
    improvement = ((weights - 1) * advantage).sum(dim=1)
    is_improving = improvement.sum() > _CLEAR_IMPROVEMENT * improvement.norm()
    at_clip = advantage + epsilon * advantage.abs()
    around_proximal = weights * at_clip
    return torch.where(
        is_improving | is_initial, around_proximal, torch.minimum(around_proximal, at_clip)
    )


def clipped_policy_loss(
    log_probs: Tensor, proximal_log_probs: Tensor, weighted_advantage: Tensor, max_gain: Tensor
) -> Tensor:
    """Compute PPO's objective, negated.

    As in ML-Agents, each action dimension and branch has a ratio of its own and is clipped alone.

    Args:
        log_probs: [B, A] Under the policy being trained.
        proximal_log_probs: [B, A] Under the policy as this update found it.
        weighted_advantage: [B, A] The advantage times `lag_weights`.
        max_gain: [B, A] From `max_gains`.
    """
    ratio = (log_probs - proximal_log_probs).exp()
    return -torch.minimum(ratio * weighted_advantage, max_gain).mean()


def scheduled(schedule: str, start: float, end: float, progress: float) -> float:
    """Find a hyperparameter's present value.

    Args:
        schedule: `linear` or `constant`.
        start: Its value at step 0.
        end: Its value at `max_steps`, if the schedule is linear.
        progress: The step as a fraction of `max_steps`.
    """
    return start if schedule == "constant" else start + (end - start) * min(progress, 1.0)
