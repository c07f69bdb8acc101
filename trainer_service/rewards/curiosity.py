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
from trainer_service.rewards.learned import LearnedSignal

_MODEL_WIDTH = 256
_FORWARD_WEIGHT, _INVERSE_WEIGHT = 2.0, 8.0


def _model(inputs: int, outputs: int) -> nn.Module:
    hidden = linear(inputs, _MODEL_WIDTH, gain=1.0)
    return nn.Sequential(hidden, nn.SiLU(), xavier_linear(_MODEL_WIDTH, outputs))


class Curiosity(LearnedSignal):
    """Rewards the steps whose outcome it fails to predict.

    It predicts features rather than observations, and the inverse model shapes these features to
    hold what actions change, so that what the agent cannot influence is of no interest.
    """

    ends_with_episode = False
    has_learned: Tensor

    @override
    def __init__(self, settings: LearnedSignalSettings, shop: Workshop) -> None:
        super().__init__(settings, shop)
        self._actions = actions = shop.spec.actions
        self._cap = 1 / settings.strength if settings.strength > 0 else math.inf
        self.encoder = Body(shop.spec, settings.network_settings)
        width, action_size = self.encoder.width, actions.continuous_size + actions.choices
        self.one_hot = OneHot(actions)
        self.forward_model = _model(width + action_size, width)
        self.inverse_model = _model(2 * width, action_size)
        self.register_buffer("has_learned", torch.zeros(()))
        self._start_learning()

    @override
    def update(self, batch: Batch, drawn: Mapping[str, Tensor]) -> dict[str, Tensor]:
        actions, (before, after) = batch.actions, self._encode(batch)
        forward_loss = self._surprise(before, actions, after).mean()
        inverse_loss = self._inverse_error(before, actions, after) / len(batch)
        self._minimize(_FORWARD_WEIGHT * forward_loss + _INVERSE_WEIGHT * inverse_loss)
        self.has_learned.fill_(1.0)
        return {
            "Losses/Curiosity Forward Loss": forward_loss.detach(),
            "Losses/Curiosity Inverse Loss": inverse_loss.detach(),
        }

    @override
    def reward(self, batch: Batch) -> Tensor:
        before, after = self._encode(batch)
        return self._surprise(before, batch.actions, after).clamp(max=self._cap) * self.has_learned

    def _encode(self, batch: Batch) -> tuple[Tensor, ...]:
        """Give the features of each step's observation and of its next, [B, H] each."""
        both = batch.observations_at(torch.cat([batch.decision, batch.outcome]))
        features: Tensor = self.encoder(self.normalizer(both))
        return features.chunk(2)

    def _surprise(self, before: Tensor, actions: dict[str, Tensor], after: Tensor) -> Tensor:
        known = torch.cat([before, actions["continuous"], self.one_hot(actions["discrete"])], dim=1)
        error: Tensor = self.forward_model(known) - after
        return 0.5 * error.square().sum(dim=1)

    def _inverse_error(self, before: Tensor, actions: dict[str, Tensor], after: Tensor) -> Tensor:
        """Score the guess at the action that led from one to the other, summed over everything."""
        guesses: Tensor = self.inverse_model(torch.cat([before, after], dim=1))
        sizes = [self._actions.continuous_size, *self._actions.branch_sizes]
        continuous, *branches = guesses.split(sizes, dim=1)
        error: Tensor = (continuous - actions["continuous"]).square().sum()
        for logits, chosen in zip(branches, actions["discrete"].T, strict=True):
            error = error + nn.functional.cross_entropy(logits, chosen, reduction="sum")
        return error
