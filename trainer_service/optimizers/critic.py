"""The value network."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from trainer_service.policy.layers import Body


class Critic(nn.Module):
    """Estimates the discounted return of each reward signal."""

    def __init__(self, body: Body | None, width: int, signals: Iterable[str]) -> None:
        """Add a head for each signal.

        Args:
            body: The critic's own, or None to read the policy's features (`shared_critic`).
            width: H.
            signals: Their names, in the order of the values.
        """
        super().__init__()
        self.body = body
        self.heads = nn.ModuleDict({name: _value_head(width) for name in signals})

    def forward(self, inputs: Sequence[Tensor], policy_features: Tensor) -> Tensor:
        """Estimate values, [B, S].

        Args:
            inputs: Normalised observations, [B, *shape] for each sensor.
            policy_features: [B, H] from the policy's body.
        """
        features = policy_features if self.body is None else self.body(inputs)
        return torch.cat([head(features) for head in self.heads.values()], dim=1)


def _value_head(width: int) -> nn.Linear:
    head = nn.Linear(width, 1)
    nn.init.xavier_uniform_(head.weight)
    nn.init.zeros_(head.bias)
    return head
