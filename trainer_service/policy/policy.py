"""The policy: everything that a worker or Unity needs in order to act. It has no critic."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from trainer_service.config.network import MAX_WEIGHT_BYTES, PolicySettings
from trainer_service.core.errors import CorralError
from trainer_service.core.specs import BehaviorSpec
from trainer_service.policy.body import Trunk
from trainer_service.policy.distributions import (
    CategoricalHead,
    Distribution,
    GaussianHead,
    SquashedHead,
    clip_and_scale,
)
from trainer_service.policy.layers import join_columns
from trainer_service.policy.normalizer import Normalizer


class ActionOutput(NamedTuple):
    """A batch of chosen actions. The mappings have `continuous`, `discrete` or both."""

    raw: dict[str, Tensor]  # [B, K] and [B, D], for training
    for_unity: dict[str, Tensor]
    log_probs: Tensor  # [B, A]
    memory: Tensor  # [B, M] for each agent's next decision


class Policy(nn.Module):
    """A normaliser, a trunk, and a head for each kind of action."""

    def __init__(self, spec: BehaviorSpec, settings: PolicySettings) -> None:
        """Build the networks.

        Raises:
            CorralError: The behaviour has no usable observations or actions, or the policy would
                be too large to send to a worker.
        """
        super().__init__()
        actions = spec.actions
        if not (actions.continuous_size or actions.branch_sizes) or 0 in actions.branch_sizes:
            raise CorralError(
                f"The behavior {spec.name!r} has no actions, or a discrete branch of size 0. "
                "Check its Behavior Parameters in Unity."
            )
        self.spec = spec
        self.settings = settings
        # Check the largest layers before building them, since they may not fit in memory.
        inputs = sum(each.nbytes for each in spec.observations if each.is_flat)
        self._check_size(inputs * settings.hidden_units)
        if self._has_hypernetwork and settings.num_layers > 1:
            self._check_size(4 * settings.hidden_units**3)
        self.normalizer = Normalizer(spec.observations, enabled=settings.normalize)
        self.trunk = Trunk(spec, settings)
        self.heads = nn.ModuleDict()
        if actions.continuous_size:
            head = SquashedHead if settings.squashed else GaussianHead
            self.heads["continuous"] = head(self.trunk.width, actions.continuous_size)
        if actions.branch_sizes:
            self.heads["discrete"] = CategoricalHead(self.trunk.width, actions.branch_sizes)
        self._check_size(sum(tensor.nbytes for tensor in self.state_dict().values()))

    def forward(
        self, observations: Sequence[Tensor], action_mask: Tensor, memory: Tensor
    ) -> tuple[dict[str, Distribution], Tensor]:
        """Return the distribution of each kind of action, and the next memory.

        Args:
            observations: Raw, [B, *shape] for each sensor.
            action_mask: [B, C] floats, 1 where a choice is allowed.
            memory: [B, M] from each agent's previous decision, or zeros at its first.
        """
        features, memory = self.trunk(self.normalizer(observations), memory)
        return self.distributions(features, action_mask), memory

    def act(
        self,
        observations: Sequence[Tensor],
        action_mask: Tensor,
        memory: Tensor,
        noise: Mapping[str, Tensor],
    ) -> ActionOutput:
        """Choose actions: by sampling, or the likeliest if the settings say `deterministic`.

        Args:
            observations: Raw, [B, *shape] for each sensor.
            action_mask: [B, C] floats, 1 where a choice is allowed.
            memory: [B, M].
            noise: By kind of action, as for `Distribution.sample_with`.
        """
        raw = {}
        for_unity = {}
        log_probs = []
        distributions, memory = self.forward(observations, action_mask, memory)
        for kind, distribution in distributions.items():
            if self.settings.deterministic:
                raw[kind] = distribution.mode()
            else:
                raw[kind] = distribution.sample_with(noise[kind])
            for_unity[kind] = distribution.for_unity(raw[kind])
            log_probs.append(distribution.log_prob(raw[kind]))
        return ActionOutput(raw, for_unity, torch.cat(log_probs, dim=1), memory)

    def evaluate(
        self, features: Tensor, action_mask: Tensor, actions: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Evaluate raw actions, given features from `trunk`, which a shared critic reads too.

        Returns:
            The actions' log-probabilities, [B, A], and the entropy, [B].
        """
        distributions = self.distributions(features, action_mask)
        log_probs = [each.log_prob(actions[kind]) for kind, each in distributions.items()]
        first, *others = (each.entropy() for each in distributions.values())
        return join_columns(log_probs), sum(others, start=first)

    def imitation_loss(self, features: Tensor, actions: Mapping[str, Tensor]) -> Tensor:
        """Return the behavioural cloning loss for an expert's actions, as Unity applied them."""
        # No mask, since a human demonstrator is not bound by the mask.
        distributions = self.distributions(features, features.new_ones(()))
        first, *others = (each.imitation_loss(actions[k]) for k, each in distributions.items())
        return sum(others, start=first)

    def distributions(self, features: Tensor, action_mask: Tensor) -> dict[str, Distribution]:
        """Return the distribution of each kind of action, given features from `trunk`."""
        return {kind: head(features, action_mask) for kind, head in self.heads.items()}

    def continuous_for_unity(self, raw: Tensor) -> Tensor:
        """Map raw continuous actions, [B, K], to the range of ±1 that Unity applies."""
        return raw.tanh() if self.settings.squashed else clip_and_scale(raw)

    def dump_weights(self) -> bytes:
        """Serialise the parameters and the normaliser."""
        # Copies, because the optimizer keeps all parameters in one flat tensor.
        copies = {
            name: tensor.to("cpu", copy=True).contiguous()
            for name, tensor in self.state_dict().items()
        }
        return safetensors.torch.save(copies)

    def load_weights(self, weights: bytes) -> None:
        """Load the result of `dump_weights` from a policy of the same shape."""
        self.load_state_dict(safetensors.torch.load(weights))

    @property
    def _has_hypernetwork(self) -> bool:
        has_goal = any(sensor.is_goal for sensor in self.spec.observations)
        return has_goal and self.settings.goal_conditioning_type == "hyper"

    def _check_size(self, weight_bytes: int) -> None:
        if weight_bytes <= MAX_WEIGHT_BYTES:
            return
        advice = "Lower `hidden_units`, or use smaller observations."
        if self._has_hypernetwork:
            advice = (
                "With a goal sensor it grows with the cube of `hidden_units`. Lower that, or set "
                "`goal_conditioning_type: none` under `network_settings`."
            )
        raise CorralError(
            f"The policy of {self.spec.name!r} would take at least {weight_bytes >> 20:,} MiB, and "
            f"a worker can be sent {MAX_WEIGHT_BYTES >> 20}. {advice}"
        )
