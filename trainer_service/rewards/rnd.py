"""Random network distillation (arXiv 1810.12894)."""

from collections.abc import Mapping

from torch import Tensor
from typing_extensions import override

from trainer_service.compute.batch import Batch
from trainer_service.compute.workshop import Workshop
from trainer_service.config.rewards import RNDSettings
from trainer_service.policy.body import Body
from trainer_service.rewards.signal import LearnedSignal


class RND(LearnedSignal):
    """Rewards rare observations, where a predictor has not yet learned to copy a random network."""

    ends_with_episode = False

    @override
    def __init__(self, settings: RNDSettings, shop: Workshop) -> None:
        super().__init__(settings, shop)
        self.target = Body(shop.spec, settings.network_settings).requires_grad_(False)
        self.predictor = Body(shop.spec, settings.network_settings)
        self._build_optimizer()

    @override
    def update(self, batch: Batch, drawn: Mapping[str, Tensor]) -> dict[str, Tensor]:
        loss = self.reward(batch).mean()
        self._minimize(loss)
        return {"Losses/RND Loss": loss.detach()}

    @override
    def reward(self, batch: Batch) -> Tensor:
        inputs = self.normalizer(batch.observations)
        error: Tensor = self.predictor(inputs) - self.target(inputs)
        return error.square().sum(dim=1)
