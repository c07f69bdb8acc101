"""SAC's learned parts besides the policy: its critics, and the price that it puts on entropy."""

import math
from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from trainer_service.algorithms.critic import ValueHeads
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.specs import ActionSpec, BehaviorSpec
from trainer_service.policy.body import Trunk
from trainer_service.policy.memory import Sequences

_DISCRETE_TARGET_SHARE = 0.2  # of the greatest entropy that a branch can have


class ValueNetwork(nn.Module):
    """A trunk with a head for each reward signal."""

    def __init__(
        self, spec: BehaviorSpec, settings: BehaviorSettings, extra_size: int = 0, outputs: int = 1
    ) -> None:
        """Build it with fresh weights.

        Args:
            spec: Gives the sensors.
            settings: Gives the shape and the signals.
            extra_size: How many continuous actions it takes besides the observations.
            outputs: Of each head.
        """
        super().__init__()
        self._outputs = outputs
        self.trunk = Trunk(spec, settings.network_settings, extra_size)
        self.heads = ValueHeads(settings.reward_signals.enabled, self.trunk.width, outputs)

    def forward(self, inputs: Sequence[Tensor], memory: Tensor, sequences: Sequences) -> Tensor:
        """Estimate returns, [B, S, outputs].

        Args:
            inputs: As for `Body`.
            memory: [Q, M] before each sequence's first step.
            sequences: Where the steps belong.
        """
        estimates: Tensor = self.heads(self.trunk.unroll(inputs, memory, sequences))
        return estimates.view(len(estimates), -1, self._outputs)


class SoftCritics(nn.Module):
    """A value, a slow copy of it, and two Q functions with an output for each discrete choice."""

    def __init__(self, spec: BehaviorSpec, settings: BehaviorSettings) -> None:
        """Build them with fresh weights.

        Args:
            spec: The behaviour's sensors and actions.
            settings: Gives their shape and the signals.
        """
        super().__init__()
        sizes = spec.actions.continuous_size, max(1, spec.actions.choices)
        self.value = ValueNetwork(spec, settings)
        self.q1, self.q2 = (ValueNetwork(spec, settings, *sizes) for _ in range(2))
        self.target = deepcopy(self.value).requires_grad_(False)


class Temperature(nn.Module):
    """A weight on the entropy of each of P parts: all continuous actions, and then each branch.

    Attributes:
        shares: [P] How each part counts in a value. The branches are averaged, as their Q is.
        branch_of: [C, D] floats, 1 where a choice belongs to a branch.
    """

    shares: Tensor
    branch_of: Tensor

    def __init__(self, actions: ActionSpec, initial: float) -> None:
        """Start them all alike.

        Args:
            actions: Gives the parts.
            initial: `init_entcoef`.
        """
        super().__init__()
        self._continuous_size = actions.continuous_size
        self._continuous_parts = min(1, actions.continuous_size)
        shares = [1.0] * self._continuous_parts + [
            1 / actions.branches for _ in actions.branch_sizes
        ]
        self.log_weights = nn.Parameter(torch.full([len(shares)], math.log(initial)))
        sizes = torch.tensor(actions.branch_sizes, dtype=torch.int64)
        branch_of = torch.eye(len(sizes)).repeat_interleave(sizes, dim=0)
        self.register_buffer("shares", torch.tensor(shares), persistent=False)
        self.register_buffer("branch_of", branch_of, persistent=False)

    def targets(self, action_mask: Tensor) -> Tensor:
        """Return the entropies at which the weights stand still, [B, P].

        Only allowed choices count. Otherwise a branch that is mostly masked could never reach its
        target, and its weight would grow without end.

        Args:
            action_mask: [B, C] floats, 1 where a choice is allowed.
        """
        discrete = _DISCRETE_TARGET_SHARE * (action_mask @ self.branch_of).clamp(min=1).log()
        return nn.functional.pad(
            discrete, [self._continuous_parts, 0], value=-self._continuous_size
        )

    def statistics(self) -> dict[str, Tensor]:
        """Return the weights by TensorBoard tag."""
        weights, split = self.log_weights.detach().exp(), self._continuous_parts
        kinds = {"Continuous": weights[:split], "Discrete": weights[split:]}
        return {f"Policy/{kind} Entropy Coeff": w.mean() for kind, w in kinds.items() if len(w)}
