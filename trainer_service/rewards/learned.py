"""What the signals with a model of their own have in common."""

from collections.abc import Mapping

from torch import Tensor
from typing_extensions import override

from trainer_service.compute.adam import Adam
from trainer_service.compute.batch import Batch, scalar
from trainer_service.compute.workshop import Workshop
from trainer_service.config.rewards import LearnedSignalSettings
from trainer_service.policy.normalizer import Normalizer
from trainer_service.rewards.signal import RewardSignal


class LearnedSignal(RewardSignal):
    """Has its own normaliser, and its own Adam at a constant rate."""

    can_capture_update = True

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
