"""A reward signal: `reward_signals: {effort: {strength: 0.1, free: 0.5}}`."""

from torch import Tensor
from typing_extensions import override

from corral.plugins import Batch, RewardSignal, RewardSignalSettings, Workshop


class EffortSettings(RewardSignalSettings):
    """Adds `free`, the largest action magnitude that is not penalised."""

    free: float = 0.0


class Effort(RewardSignal):
    """Penalises large continuous actions, for a calmer policy without a new build."""

    settings_type = EffortSettings

    @override
    def __init__(self, settings: EffortSettings, shop: Workshop) -> None:
        super().__init__(settings, shop)
        self._free = settings.free

    @override
    def reward(self, batch: Batch) -> Tensor:
        excess = (batch.applied.abs() - self._free).clamp(min=0)  # [steps, continuous actions]
        return -excess.square().sum(dim=1)
