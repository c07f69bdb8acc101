"""The interface of a reward signal."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from torch import Tensor, nn
from typing_extensions import override

from trainer_service.compute.batch import Batch
from trainer_service.compute.workshop import Workshop
from trainer_service.config.rewards import RewardSignalSettings


class RewardSignalResult(NamedTuple):
    """A reward for each step, with and without the signal's strength."""

    scaled: Tensor  # [B]
    unscaled: Tensor  # [B]


class RewardSignal(nn.Module, ABC):
    """A source of reward, which gets a value head of its own and may own a model."""

    ends_with_episode: ClassVar[bool] = True
    """If false, the value of an episode's last observation counts even when it terminated."""

    can_capture_update: ClassVar[bool] = False
    """Whether `update` may be recorded once and replayed, which skips its Python code."""

    settings_type: ClassVar[type[RewardSignalSettings]] = RewardSignalSettings
    """What a plugin's entry under `reward_signals` is read as."""

    def __init__(self, settings: RewardSignalSettings, shop: Workshop) -> None:
        """Keep the strength and the discount.

        Args:
            settings: The signal's entry under `reward_signals`.
            shop: What it is built with.
        """
        super().__init__()
        self.strength, self.gamma = settings.strength, settings.gamma

    def absorb(self, batch: Batch) -> None:
        """Take note of new experience, once, before any of it is rewarded.

        Args:
            batch: All of an update's steps.
        """

    def evaluate(self, batch: Batch) -> RewardSignalResult:
        """Reward some steps.

        Args:
            batch: The steps.
        """
        unscaled = self.reward(batch)
        return RewardSignalResult(self.strength * unscaled, unscaled)

    def draw(self, steps: int) -> dict[str, Tensor]:
        """Draw all that is random in one `update`, which can then be captured.

        Args:
            steps: B.

        Returns:
            Tensors under names that no other signal uses.
        """
        return {}

    def update(self, batch: Batch, drawn: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Take one gradient step of the signal's own model, if it has one.

        Args:
            batch: The policy's minibatch.
            drawn: Holds what `draw` gave.

        Returns:
            Scalars by TensorBoard tag, still on the device.
        """
        return {}

    def state(self) -> Mapping[str, Tensor]:
        """Return all that it has learned, by name. Writing to a tensor changes the signal."""
        return {}

    @abstractmethod
    def reward(self, batch: Batch) -> Tensor:
        """Return the unscaled reward of each step, [B].

        Args:
            batch: The steps.
        """


class Extrinsic(RewardSignal):
    """An agent's own reward plus its group's."""

    @override
    def reward(self, batch: Batch) -> Tensor:
        return batch.reward + batch.group_reward
