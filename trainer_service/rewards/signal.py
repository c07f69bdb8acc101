"""The interface of a reward signal."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from trainer_service.config.behavior import RewardSignalSettings
from trainer_service.core.specs import BehaviorSpec
from trainer_service.rewards.batch import Batch


class RewardSignalResult(NamedTuple):
    """A reward for each step, with and without the signal's strength."""

    scaled: Tensor  # [B]
    unscaled: Tensor  # [B]


class RewardSignal(nn.Module, ABC):
    """A source of reward, which gets a value head of its own and may own a model."""

    ends_with_episode: ClassVar[bool] = True
    """If false, the value of an episode's last observation counts even when it terminated."""

    def __init__(self, spec: BehaviorSpec, settings: RewardSignalSettings) -> None:
        """Keep the strength and the discount.

        Args:
            spec: The behaviour that is rewarded.
            settings: The signal's entry under `reward_signals`.
        """
        super().__init__()
        self.strength, self.gamma = settings.strength, settings.gamma

    def evaluate(self, batch: Batch) -> RewardSignalResult:
        """Reward some steps.

        Args:
            batch: The steps.
        """
        unscaled = self._reward(batch)
        return RewardSignalResult(self.strength * unscaled, unscaled)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        """Take one gradient step of the signal's own model, if it has one.

        Args:
            batch: The policy's minibatch.

        Returns:
            Scalars by TensorBoard tag, still on the device.
        """
        return {}

    @abstractmethod
    def _reward(self, batch: Batch) -> Tensor:
        """Return the unscaled reward of each step, [B]."""
