"""PPO's policy loss, as pure functions. None of them makes the host wait for the device.

Three policies appear. The behaviour policy chose the actions, and may be some updates old. The
proximal policy is the policy at the start of this update. The current policy is being trained.
Without policy lag the first two are the same, and the loss is that of plain PPO.
"""

import torch
from torch import Tensor

_CLEAR_IMPROVEMENT = 3.0  # standard errors


def lag_weights(proximal_log_probs: Tensor, behavior_log_probs: Tensor, *, cap: float) -> Tensor:
    """Compute importance weights from the behaviour policy to the proximal policy, [N, A].

    The cap on a weight keeps a few stale steps from dominating the update.
    """
    return (proximal_log_probs - behavior_log_probs).exp().clamp(max=cap)


def max_gains(advantage: Tensor, weights: Tensor, is_initial: Tensor, *, epsilon: float) -> Tensor:
    """Compute the value at which each term of PPO's objective is clipped, [N, A].

    The decoupled objective (arXiv 2110.00641) lets every update move a probability by epsilon. But
    a stale step does not show what later updates have already done, so near an optimum the policy
    overshoots, and now and then collapses. So the ratio to the behaviour policy is clipped too,
    unless these steps, which the later updates never saw, clearly show that those updates helped.

    Args:
        advantage: [N, 1] Standardised, for all of an update's steps.
        weights: [N, A] From `lag_weights`.
        is_initial: [N, 1] Whether the untrained policy acted. Its normaliser had seen nothing, so
            staying near that policy would teach the network to imitate saturated inputs.
        epsilon: How far a ratio may move from 1 and still raise the objective.
    """
    # Each step's estimate of how much better the proximal policy is than the behaviour policy.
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
    """Compute PPO's clipped surrogate objective, negated.

    min(ratio·A, clip(ratio, 1 - ε, 1 + ε)·A) equals min(ratio·A, A + ε·|A|). The second term does
    not depend on the current policy, so `max_gains` computes it once per update. As in ML-Agents,
    each action dimension and branch has its own ratio and is clipped separately.

    Args:
        log_probs: [B, A] Under the current policy.
        proximal_log_probs: [B, A] Under the proximal policy.
        weighted_advantage: [B, A] The advantage times `lag_weights`.
        max_gain: [B, A] From `max_gains`.
    """
    ratio = (log_probs - proximal_log_probs).exp()
    return -(ratio * weighted_advantage).clamp(max=max_gain).mean()
