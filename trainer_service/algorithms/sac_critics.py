"""SAC's learned parts besides the policy: the critics and the entropy coefficients."""

import math
from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from trainer_service.algorithms.actor_critic import ValueHeads
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.specs import ActionSpec, BehaviorSpec
from trainer_service.policy.body import Trunk
from trainer_service.policy.memory import Sequences

_DISCRETE_TARGET_FRACTION = 0.2  # of a branch's maximum entropy


class ValueNetwork(nn.Module):
    """A trunk with a head for each reward signal. A Q network has `extra_size` action inputs."""

    def __init__(
        self, spec: BehaviorSpec, settings: BehaviorSettings, extra_size: int = 0, outputs: int = 1
    ) -> None:
        super().__init__()
        self._outputs = outputs
        self.trunk = Trunk(spec, settings.network_settings, extra_size)
        self.heads = ValueHeads(settings.reward_signals.enabled, self.trunk.width, outputs)

    def forward(self, inputs: Sequence[Tensor], memory: Tensor, sequences: Sequences) -> Tensor:
        """Estimate returns, [B, S, outputs]. The arguments are those of `Trunk.unroll`."""
        estimates: Tensor = self.heads(self.trunk.unroll(inputs, memory, sequences))
        return estimates.view(len(estimates), -1, self._outputs)


class SoftCritics(nn.Module):
    """A value network, its target copy, and two Q networks with an output per discrete choice."""

    def __init__(self, spec: BehaviorSpec, settings: BehaviorSettings) -> None:
        super().__init__()
        action_inputs = spec.actions.continuous_size
        outputs = max(1, spec.actions.choices)
        self.value = ValueNetwork(spec, settings)
        self.q1 = ValueNetwork(spec, settings, action_inputs, outputs)
        self.q2 = ValueNetwork(spec, settings, action_inputs, outputs)
        self.target = deepcopy(self.value).requires_grad_(False)


class Temperature(nn.Module):
    """The coefficients (alpha) of P entropy terms: all continuous actions, and then each branch.

    Attributes:
        log_weights: [P] The logarithms of the coefficients.
        value_scales: [P] Each term's factor in a value target. Branches are averaged, as in Q.
        branch_of: [C, D] floats, 1 where a choice belongs to a branch.
    """

    value_scales: Tensor
    branch_of: Tensor

    def __init__(self, actions: ActionSpec, init_entcoef: float) -> None:
        super().__init__()
        self._continuous_size = actions.continuous_size
        self._continuous_terms = min(1, actions.continuous_size)
        value_scales = [1.0] if actions.continuous_size else []
        value_scales += [1 / actions.branches for _ in actions.branch_sizes]
        self.log_weights = nn.Parameter(torch.full([len(value_scales)], math.log(init_entcoef)))
        sizes = torch.tensor(actions.branch_sizes, dtype=torch.int64)
        branch_of = torch.eye(len(sizes)).repeat_interleave(sizes, dim=0)
        self.register_buffer("value_scales", torch.tensor(value_scales), persistent=False)
        self.register_buffer("branch_of", branch_of, persistent=False)

    def target_entropies(self, action_mask: Tensor) -> Tensor:
        """Return the entropies that the coefficients steer towards, [B, P].

        Only allowed choices count. Otherwise a branch that is mostly masked could never reach its
        target, and its coefficient would grow without limit.

        Args:
            action_mask: [B, C] floats, 1 where a choice is allowed.
        """
        discrete = _DISCRETE_TARGET_FRACTION * (action_mask @ self.branch_of).clamp(min=1).log()
        return nn.functional.pad(
            discrete, [self._continuous_terms, 0], value=-self._continuous_size
        )

    def statistics(self) -> dict[str, Tensor]:
        """Return the mean coefficient of each kind of action, by TensorBoard tag."""
        weights = self.log_weights.detach().exp()
        split = self._continuous_terms
        kinds = {"Continuous": weights[:split], "Discrete": weights[split:]}
        return {f"Policy/{kind} Entropy Coeff": w.mean() for kind, w in kinds.items() if len(w)}
