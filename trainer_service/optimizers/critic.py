"""The value network."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from trainer_service.policy.layers import xavier_linear
from trainer_service.policy.trunk import Trunk


class Critic(nn.Module):
    """Estimates the discounted return of each reward signal."""

    def __init__(self, trunk: Trunk | None, width: int, signals: Iterable[str]) -> None:
        """Add a head for each signal.

        Args:
            trunk: The critic's own, or None to read the policy's features (`shared_critic`).
            width: Of the features.
            signals: Their names, in the order of the values.
        """
        super().__init__()
        self.trunk = trunk
        self.heads = nn.ModuleDict({name: xavier_linear(width, 1) for name in signals})

    def forward(self, features: Tensor) -> Tensor:
        """Estimate values, [B, S].

        Args:
            features: [B, width] from its trunk, or else from the policy's.
        """
        return torch.cat([head(features) for head in self.heads.values()], dim=1)
