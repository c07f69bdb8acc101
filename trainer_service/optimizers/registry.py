"""The algorithms, by `trainer_type`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.specs import BehaviorSpec
from trainer_service.optimizers.experience import Experience
from trainer_service.optimizers.optimizer import Optimizer
from trainer_service.optimizers.ppo import PPO
from trainer_service.optimizers.rollout_buffer import RolloutBuffer


class Algorithm(NamedTuple):
    """How to make the two halves of a trainer."""

    optimizer: Callable[[BehaviorSpec, BehaviorSettings, torch.device, int], Optimizer[Any]]
    experience: Callable[[BehaviorSettings], Experience]


def _rollout_buffer(settings: BehaviorSettings) -> Experience:
    return RolloutBuffer(settings.hyperparameters.buffer_size, settings.time_horizon)


ALGORITHMS = {"ppo": Algorithm(PPO, _rollout_buffer)}
