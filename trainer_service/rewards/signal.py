"""The interface of a reward signal, the extrinsic signal, and the base of the learned signals."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor, nn
from typing_extensions import override

from trainer_service.compute.adam import Adam
from trainer_service.compute.batch import Batch, scalar
from trainer_service.compute.workshop import Workshop
from trainer_service.config.rewards import LearnedSignalSettings, RewardSignalSettings
from trainer_service.policy.normalizer import Normalizer


class RewardSignal(nn.Module, ABC):
    """A source of reward, which gets a value head of its own and may own a model."""

    ends_with_episode: ClassVar[bool] = True
    """If false, the value of an episode's last observation counts even when it terminated."""

    can_capture_update: ClassVar[bool] = False
    """Whether `update` may be captured as a graph, after which its Python code no longer runs."""

    settings_type: ClassVar[type[RewardSignalSettings]] = RewardSignalSettings
    """The class that parses a plugin's entry under `reward_signals`."""

    def __init__(self, settings: RewardSignalSettings, shop: Workshop) -> None:
        super().__init__()
        self.strength = settings.strength
        self.gamma = settings.gamma

    def absorb(self, batch: Batch) -> None:
        """See all new steps of an update once, before they are rewarded. A normaliser uses this."""

    def evaluate(self, batch: Batch) -> Tensor:
        """Return each step's reward times the strength, [B]."""
        return self.strength * self.reward(batch)

    def draw(self, steps: int) -> dict[str, Tensor]:
        """Generate all random numbers for one `update` of B steps, so that it can be captured.

        Returns:
            Tensors under names that no other signal uses.
        """
        return {}

    def update(self, batch: Batch, drawn: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Take one gradient step of the signal's own model, if it has one.

        Args:
            batch: A minibatch.
            drawn: Includes the tensors from `draw`.

        Returns:
            Scalars by TensorBoard tag, still on the device.
        """
        return {}

    def state(self) -> Mapping[str, Tensor]:
        """Return all learned tensors by name. Writing to a tensor changes the signal."""
        return {}

    @abstractmethod
    def reward(self, batch: Batch) -> Tensor:
        """Return each step's reward before it is scaled by the strength, [B]."""


class Extrinsic(RewardSignal):
    """The environment's reward: the agent's own plus its group's."""

    @override
    def reward(self, batch: Batch) -> Tensor:
        return batch.reward + batch.group_reward


class LearnedSignal(RewardSignal):
    """A signal with a model, its own normaliser, and its own Adam at a constant learning rate.

    A subclass's constructor builds the networks, and then calls `_build_optimizer`.
    """

    can_capture_update = True

    def __init__(self, settings: LearnedSignalSettings, shop: Workshop) -> None:
        super().__init__(settings, shop)
        self._learning_rate = scalar(settings.learning_rate, shop.device)
        self._device = shop.device
        self.normalizer = Normalizer(
            shop.spec.observations, enabled=settings.network_settings.normalize
        )

    @override
    def absorb(self, batch: Batch) -> None:
        self.normalizer.absorb(batch.rows.observations, batch.decision)

    @override
    def state(self) -> Mapping[str, Tensor]:
        return self.state_dict() | {f"adam.{name}": t for name, t in self._adam.state().items()}

    def _build_optimizer(self) -> None:
        self.to(self._device)
        self._adam = Adam((name, p) for name, p in self.named_parameters() if p.requires_grad)

    def _minimize(self, loss: Tensor) -> None:
        self._adam.minimize(loss, self._learning_rate)
