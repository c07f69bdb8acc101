"""What the signals with a model of their own have in common."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from typing_extensions import override

from trainer_service.compute.adam import Adam
from trainer_service.compute.batch import Batch, scalar
from trainer_service.compute.workshop import Workshop
from trainer_service.config.rewards import LearnedSignalSettings
from trainer_service.core.specs import ActionSpec
from trainer_service.policy.normalizer import Normalizer
from trainer_service.rewards.signal import RewardSignal


class LearnedSignal(RewardSignal):
    """Has its own normaliser, and its own Adam at a constant rate."""

    def __init__(self, settings: LearnedSignalSettings, shop: Workshop) -> None:
        """Begin. A subclass builds its networks, and then calls `_start_learning`.

        Args:
            settings: The signal's entry under `reward_signals`.
            shop: What it is built with.
        """
        super().__init__(settings, shop)
        self._learning_rate, self._device = scalar(settings.learning_rate, shop.device), shop.device
        self.normalizer = Normalizer(
            shop.spec.observations, enabled=settings.network_settings.normalize
        )

    @override
    def absorb(self, batch: Batch) -> None:
        self.normalizer.absorb(batch.row_observations, batch.decision)

    @override
    def state(self) -> Mapping[str, Tensor]:
        return self.state_dict() | {f"adam.{name}": t for name, t in self._adam.state().items()}

    def _start_learning(self) -> None:
        self.to(self._device)
        self._adam = Adam((name, p) for name, p in self.named_parameters() if p.requires_grad)

    def _minimize(self, loss: Tensor) -> None:
        self._adam.minimize(loss, self._learning_rate)


class OneHot(nn.Module):
    """Spreads each branch's choice over its columns."""

    offsets: Tensor

    def __init__(self, actions: ActionSpec) -> None:
        """Find where each branch begins.

        Args:
            actions: Gives the branches, of which there may be none.
        """
        super().__init__()
        self._choices = actions.choices
        sizes = torch.tensor(actions.branch_sizes, dtype=torch.int64)
        self.register_buffer("offsets", sizes.cumsum(0) - sizes, persistent=False)

    def forward(self, discrete: Tensor) -> Tensor:
        """Encode choices as floats, [B, C].

        Args:
            discrete: [B, D].
        """
        zeros = torch.zeros(len(discrete), self._choices, device=discrete.device)
        return zeros.scatter_(1, discrete + self.offsets, 1.0)
