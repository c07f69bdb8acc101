"""A slowly moving copy of the policy, towards which the policy is pulled.

Under self-play, plain policy gradients circle around an equilibrium for ever. The pull turns the
circle into a spiral that closes in, as in magnetic mirror descent (arXiv 2206.05825) and NashPG
(arXiv 2510.18183).
"""

from collections.abc import Mapping
from copy import deepcopy

import torch
from torch import Tensor

from trainer_service.algorithms.matching import describe_actions
from trainer_service.buffers.packed_episodes import CriticMemory, PackedEpisodes
from trainer_service.compute.batch import Batch
from trainer_service.policy.policy import Policy

MAGNET_LOSS = "Losses/Magnet Loss"


class Magnet:
    """Its weights are a running average of the policy's, and it shares the policy's normaliser."""

    def __init__(self, policy: Policy, device: torch.device) -> None:
        self._policy = policy
        self._copy = deepcopy(policy, {id(policy.normalizer): policy.normalizer})
        self._copy.requires_grad_(False)
        self._memory = CriticMemory(policy.settings.memory_size, device)
        # 0 until the first update, since the policy's own weights may yet be loaded.
        self._is_set = torch.zeros((), device=device)

    @torch.no_grad()
    def follow(self, share: float) -> None:
        """Move this share of the way to the policy."""
        weight = (1 - self._is_set).clamp(min=min(share, 1.0))
        for own, followed in zip(self._copy.parameters(), self._policy.parameters(), strict=True):
            own.lerp_(followed, weight)
        self._is_set.fill_(1)

    def describe(self, steps: Batch, packed: PackedEpisodes) -> dict[str, Tensor]:
        """Return what the magnet would have done at each step."""
        return describe_actions(self._copy, self._memory, steps, packed)

    def state(self) -> Mapping[str, Tensor]:
        return {"is_set": self._is_set, **dict(self._copy.named_parameters())}
