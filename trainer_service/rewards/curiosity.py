"""The intrinsic curiosity module (arXiv 1705.05363)."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from typing_extensions import override

from trainer_service.compute.batch import Batch
from trainer_service.compute.workshop import Workshop
from trainer_service.config.rewards import LearnedSignalSettings
from trainer_service.policy.body import Body
from trainer_service.policy.layers import OneHot, linear, xavier_linear
from trainer_service.rewards.signal import LearnedSignal

_MODEL_WIDTH = 256
_FORWARD_WEIGHT = 2.0
_INVERSE_WEIGHT = 8.0


def _mlp(inputs: int, outputs: int) -> nn.Module:
    hidden = linear(inputs, _MODEL_WIDTH, gain=1.0)
    return nn.Sequential(hidden, nn.SiLU(), xavier_linear(_MODEL_WIDTH, outputs))


class Curiosity(LearnedSignal):
    """Rewards the steps whose outcome a forward model fails to predict.

    The forward model predicts features rather than observations. The inverse model trains those
    features to encode what actions change, so what the agent cannot influence earns no reward.
    """

    ends_with_episode = False
    has_learned: Tensor

    @override
    def __init__(self, settings: LearnedSignalSettings, shop: Workshop) -> None:
        super().__init__(settings, shop)
        actions = shop.spec.actions
        self._actions = actions
        self._max_reward = 1 / settings.strength if settings.strength > 0 else math.inf
        self.encoder = Body(shop.spec, settings.network_settings)
        width = self.encoder.width
        action_size = actions.continuous_size + actions.choices
        self.one_hot = OneHot(actions)
        self.forward_model = _mlp(width + action_size, width)
        self.inverse_model = _mlp(2 * width, action_size)
        self.register_buffer("has_learned", torch.zeros(()))
        self._build_optimizer()

    @override
    def update(self, batch: Batch, drawn: Mapping[str, Tensor]) -> dict[str, Tensor]:
        actions = batch.actions
        features, next_features = self._encode(batch)
        forward_loss = self._forward_error(features, actions, next_features).mean()
        inverse_loss = self._inverse_error(features, actions, next_features) / len(batch)
        self._minimize(_FORWARD_WEIGHT * forward_loss + _INVERSE_WEIGHT * inverse_loss)
        self.has_learned.fill_(1.0)
        return {
            "Losses/Curiosity Forward Loss": forward_loss.detach(),
            "Losses/Curiosity Inverse Loss": inverse_loss.detach(),
        }

    @override
    def reward(self, batch: Batch) -> Tensor:
        features, next_features = self._encode(batch)
        error = self._forward_error(features, batch.actions, next_features)
        return error.clamp(max=self._max_reward) * self.has_learned

    def _encode(self, batch: Batch) -> tuple[Tensor, ...]:
        """Return the features of each step's observation and next observation, [B, H] each."""
        both = batch.observations_at(torch.cat([batch.decision, batch.outcome]))
        encoded: Tensor = self.encoder(self.normalizer(both))
        return encoded.chunk(2)

    def _forward_error(
        self, features: Tensor, actions: dict[str, Tensor], next_features: Tensor
    ) -> Tensor:
        choices = self.one_hot(actions["discrete"])
        inputs = torch.cat([features, actions["continuous"], choices], dim=1)
        error: Tensor = self.forward_model(inputs) - next_features
        return 0.5 * error.square().sum(dim=1)

    def _inverse_error(
        self, features: Tensor, actions: dict[str, Tensor], next_features: Tensor
    ) -> Tensor:
        """Return the error of the inverse model's predicted actions, summed over the batch."""
        predictions: Tensor = self.inverse_model(torch.cat([features, next_features], dim=1))
        sizes = [self._actions.continuous_size, *self._actions.branch_sizes]
        continuous, *branches = predictions.split(sizes, dim=1)
        error: Tensor = (continuous - actions["continuous"]).square().sum()
        for logits, choices in zip(branches, actions["discrete"].T, strict=True):
            error = error + nn.functional.cross_entropy(logits, choices, reduction="sum")
        return error
