"""Training a critic on returns of unit size, whatever the size of the scene's rewards."""

from collections.abc import Collection, Iterable, Mapping
from typing import cast

import torch
from torch import Tensor, nn

_MEMORY = 0.8  # the weight that the statistics of earlier updates keep at each update
_TINY = 1e-20


class PopArt(nn.Module):
    """The running mean and deviation of one signal's returns (arXiv 1602.07714).

    The deviation is 0 until a reward has come, so every value is then exactly 0 and the critic's
    random outputs cannot pass for advantages.
    """

    weight: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("weight", "mean", "std"):
            self.register_buffer(name, torch.zeros(()))

    def forward(self, returns: Tensor, head: nn.Linear) -> Tensor:
        """Take in an update's returns, [N], and return them standardised.

        The critic's linear `head` is rescaled so that its estimates keep their meaning.
        """
        # Nothing is squared at its own size, which could overflow. Apple's GPUs have no float64.
        peak = returns.abs().max().clamp(min=_TINY)
        batch_std, batch_mean = (peak * x for x in torch.std_mean(returns / peak, correction=0))
        self.weight.mul_(_MEMORY).add_(1)
        share = 1 / self.weight  # of these returns in the new statistics
        shift = batch_mean - self.mean
        mean = self.mean + share * shift
        earlier_std = torch.hypot(self.std, share.sqrt() * shift)  # around the new mean
        std = torch.hypot((1 - share).sqrt() * earlier_std, share.sqrt() * batch_std)
        divisor = std.clamp(min=_TINY)
        head.weight.mul_(self.std / divisor)
        head.bias.copy_((head.bias * self.std + self.mean - mean) / divisor * (self.std > 0))
        self.mean.copy_(mean)
        self.std.copy_(std)
        return (returns - self.mean) / divisor


class ReturnScales(nn.ModuleDict):
    """A `PopArt` for each of the S reward signals, under the signal's name."""

    def __init__(self, signals: Iterable[str]) -> None:
        super().__init__({name: PopArt() for name in signals})

    def to_returns(self, outputs: Tensor) -> Tensor:
        """Turn a critic's outputs, [N, S], into the rewards' own units."""
        scales = cast(Collection[PopArt], self.values())
        mean = torch.stack([scale.mean for scale in scales])
        std = torch.stack([scale.std for scale in scales])
        return outputs * std + mean

    def absorb(self, returns: Tensor, heads: nn.ModuleDict) -> Tensor:
        """Take in an update's returns, [N, S], and return the critic's targets."""
        columns = zip(self.values(), returns.unbind(1), heads.values(), strict=True)
        return torch.stack([scale(each, head) for scale, each, head in columns], dim=1)


class RewardScale(nn.Module):
    """Divides SAC's rewards by the typical size of a return, as SimbaV2 does (arXiv 2502.15280).

    All signals share the divisor, so that their strengths keep their meaning.
    """

    count: Tensor
    mean_square: Tensor

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self._terms = 1 / max(1 - gamma**2, 1e-3)  # A return's variance, in that of one reward.
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean_square", torch.zeros(()))

    def absorb(self, rewards: Mapping[str, Tensor]) -> None:
        """Take in the new steps' rewards, [N] for each signal."""
        total = torch.stack(list(rewards.values())).sum(dim=0)
        self.count.add_(len(total))
        share = len(total) / self.count
        self.mean_square.lerp_(total.square().mean(), share)

    def forward(self, rewards: Tensor) -> Tensor:
        return rewards / (self._terms * self.mean_square).sqrt().clamp(min=_TINY)
