"""The reward that the scene gives."""

from torch import Tensor
from typing_extensions import override

from trainer_service.compute.batch import Batch
from trainer_service.rewards.signal import RewardSignal


class Extrinsic(RewardSignal):
    """An agent's own reward plus its group's."""

    @override
    def reward(self, batch: Batch) -> Tensor:
        return batch.reward + batch.group_reward
