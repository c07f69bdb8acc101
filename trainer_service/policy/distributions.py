"""Action distributions, and the heads that make them from a network's features.

This code is also traced to ONNX, so it uses only operators that every Unity version imports.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Protocol

import torch
from torch import Tensor, nn
from typing_extensions import override

from trainer_service.core.specs import CONTINUOUS_RAW_LIMIT
from trainer_service.policy.layers import join_columns, linear

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_MASKED_LOGIT = -1e8
_LOG_STD_RANGE = -20.0, 2.0


def clip_and_scale(raw: Tensor) -> Tensor:
    """Map a Gaussian's samples, [B, K] and mostly within ±3, to Unity's range of ±1."""
    return raw.clamp(-CONTINUOUS_RAW_LIMIT, CONTINUOUS_RAW_LIMIT) / CONTINUOUS_RAW_LIMIT


class Distribution(Protocol):
    """A batch of distributions over one kind of action, whose dimensions are independent."""

    def sample(self) -> Tensor:
        """Sample raw actions, [B, dimensions]."""

    def sample_with(self, noise: Tensor) -> Tensor:
        """Sample raw actions using the caller's random numbers, [B, dimensions].

        Args:
            noise: Standard normal, [B, K], or for discrete actions standard Gumbel, [B, C].
        """

    def mode(self) -> Tensor:
        """Return the likeliest raw actions, [B, dimensions]."""

    def centre(self) -> Tensor:
        """Return the mean action in Unity's units, [B, K], or each choice's probability, [B, C]."""

    def log_prob(self, actions: Tensor) -> Tensor:
        """Return the log-probability of each dimension of raw actions, [B, dimensions]."""

    def entropy(self) -> Tensor:
        """Return the entropy that the loss rewards, [B]."""

    def for_unity(self, actions: Tensor) -> Tensor:
        """Map raw actions to those that an agent receives, [B, dimensions]."""

    def imitation_loss(self, actions: Tensor) -> Tensor:
        """Return the behavioural cloning loss, as a mean over the batch and the dimensions.

        Args:
            actions: The expert's, as the agent received them, [B, dimensions].
        """

    def describe(self) -> Tensor:
        """Return the distribution in a form that a PPO policy can be matched to, [B, any]."""

    def distance_to(self, described: Tensor) -> Tensor:
        """Return the mean distillation loss against another distribution's `describe`."""


@dataclass(frozen=True)
class ClippedGaussian(Distribution):
    """A Gaussian whose range of ±3 is scaled to Unity's ±1. Training sees the unclipped sample."""

    mean: Tensor  # [B, K]
    log_std: Tensor  # [1, K] or [B, K]

    @override
    def sample(self) -> Tensor:
        return self.sample_with(torch.randn_like(self.mean))

    @override
    def sample_with(self, noise: Tensor) -> Tensor:
        return self.mean + noise * self.log_std.exp()

    @override
    def mode(self) -> Tensor:
        return self.mean

    @override
    def centre(self) -> Tensor:
        return self.mean / CONTINUOUS_RAW_LIMIT  # Unclipped, so that it always has a gradient.

    @override
    def log_prob(self, actions: Tensor) -> Tensor:
        deviations = (actions - self.mean) * (-self.log_std).exp()
        return (-_LOG_ROOT_TWO_PI - self.log_std).add(deviations * deviations, alpha=-0.5)

    @override
    def entropy(self) -> Tensor:
        # The mean over dimensions, not the sum: ML-Agents' `beta` is tuned to that.
        return (self.log_std.mean() + (0.5 + _LOG_ROOT_TWO_PI)).expand(len(self.mean))

    @override
    def for_unity(self, actions: Tensor) -> Tensor:
        return clip_and_scale(actions)

    @override
    def imitation_loss(self, actions: Tensor) -> Tensor:
        # The expected squared error of a raw sample, which needs no sample.
        return (
            (self.mean - CONTINUOUS_RAW_LIMIT * actions).square() + (2 * self.log_std).exp()
        ).mean()

    @override
    def describe(self) -> Tensor:
        return torch.cat([self.mean, self.log_std.exp().expand_as(self.mean)], dim=1)

    @override
    def distance_to(self, described: Tensor) -> Tensor:
        # The squared Wasserstein distance. Under KL, a student would widen to cover its errors.
        return 2 * (self.describe() - described).square().mean()


@dataclass(frozen=True)
class SquashedGaussian(ClippedGaussian):
    """A Gaussian that tanh maps to Unity's ±1. Raw actions are from before the tanh."""

    @override
    def centre(self) -> Tensor:
        return self.mean.tanh()

    @override
    def log_prob(self, actions: Tensor) -> Tensor:
        # The log of tanh's slope, 1 - tanh², in a form that stays finite.
        log_slope = 2 * (math.log(2) - actions - nn.functional.softplus(-2 * actions))
        return super().log_prob(actions) - log_slope

    @override
    def entropy(self) -> Tensor:
        # Before the tanh, as ML-Agents reports it. SAC's loss uses samples instead.
        return self.log_std.mean(dim=1) + (0.5 + _LOG_ROOT_TWO_PI)

    @override
    def for_unity(self, actions: Tensor) -> Tensor:
        return actions.tanh()

    @override
    def imitation_loss(self, actions: Tensor) -> Tensor:
        # The expected squared error of a sample.
        centre, spread = self._linearized()
        return ((centre - actions).square() + spread.square()).mean()

    @override
    def describe(self) -> Tensor:
        return CONTINUOUS_RAW_LIMIT * torch.cat(self._linearized(), dim=1)

    def _linearized(self) -> tuple[Tensor, Tensor]:
        """Return the mean and deviation after a tanh that is linearised around the mean."""
        centre = self.mean.tanh()
        return centre, self.log_std.exp() * (1 - centre.detach().square())


@dataclass(frozen=True)
class MaskedCategorical(Distribution):
    """One categorical distribution for each branch."""

    logits: Tensor  # [B, C] already masked
    branches: tuple[slice, ...]  # each branch's columns

    @override
    def sample(self) -> Tensor:
        samples = [torch.multinomial(logits.softmax(dim=1), 1) for logits in self._by_branch()]
        return torch.cat(samples, dim=1)

    @override
    def sample_with(self, noise: Tensor) -> Tensor:
        # The Gumbel-max trick: the argmax of logits plus Gumbel noise samples their softmax.
        return replace(self, logits=self.logits + noise).mode()

    @override
    def mode(self) -> Tensor:
        return torch.cat([each.argmax(dim=1, keepdim=True) for each in self._by_branch()], dim=1)

    @override
    def centre(self) -> Tensor:
        return self.all_log_probs().exp()

    @override
    def log_prob(self, actions: Tensor) -> Tensor:
        branch_log_probs = [
            branch.gather(1, actions[:, index, None])
            for index, branch in enumerate(self._log_probs_by_branch)
        ]
        return join_columns(branch_log_probs)

    @override
    def entropy(self) -> Tensor:
        log_probs = self.all_log_probs()
        return -(log_probs.exp() * log_probs).sum(dim=1)

    @override
    def for_unity(self, actions: Tensor) -> Tensor:
        return actions

    @override
    def imitation_loss(self, actions: Tensor) -> Tensor:
        return -self.log_prob(actions).mean()

    @override
    def describe(self) -> Tensor:
        return self.centre()

    @override
    def distance_to(self, described: Tensor) -> Tensor:
        # The KL divergence, which unlike the cross-entropy is 0 for a perfect student.
        divergence = torch.xlogy(described, described) - described * self.all_log_probs()
        return divergence.sum(dim=1).mean() / len(self.branches)

    def all_log_probs(self) -> Tensor:
        """Return the log-probability of every choice of every branch, [B, C]."""
        return join_columns(self._log_probs_by_branch)

    @cached_property
    def _log_probs_by_branch(self) -> list[Tensor]:
        return [branch.log_softmax(dim=1) for branch in self._by_branch()]

    def _by_branch(self) -> list[Tensor]:
        return [self.logits[:, columns] for columns in self.branches]


class GaussianHead(nn.Module):
    """Continuous actions, with a learned standard deviation that is independent of the state."""

    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.mean = linear(width, size, gain=0.2)
        self.log_std = nn.Parameter(torch.zeros(1, size))

    def forward(self, features: Tensor, action_mask: Tensor) -> Distribution:
        return ClippedGaussian(self.mean(features), self.log_std)


class SquashedHead(nn.Module):
    """SAC's continuous actions, whose mean and standard deviation both depend on the state."""

    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.mean = linear(width, size, gain=0.2)
        self.log_std = linear(width, size, gain=0.2)

    def forward(self, features: Tensor, action_mask: Tensor) -> Distribution:
        return SquashedGaussian(self.mean(features), self.log_std(features).clamp(*_LOG_STD_RANGE))


class CategoricalHead(nn.Module):
    """Discrete actions: the logits of all branches from one layer."""

    def __init__(self, width: int, branch_sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.logits = linear(width, sum(branch_sizes), gain=0.1)
        bounds = accumulate(branch_sizes, initial=0)
        self._branches = tuple(slice(start, end) for start, end in pairwise(bounds))

    def forward(self, features: Tensor, action_mask: Tensor) -> Distribution:
        """Make the distribution. `action_mask` is [B, C] floats, 1 where a choice is allowed."""
        # Unity's importer may swap the operands of `1 - mask`, and Barracuda lacks Where and Split.
        logits = self.logits(features) * action_mask + (action_mask + -1.0) * -_MASKED_LOGIT
        return MaskedCategorical(logits, self._branches)
